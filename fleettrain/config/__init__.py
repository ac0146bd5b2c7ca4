"""Options from flags and YAML files."""
