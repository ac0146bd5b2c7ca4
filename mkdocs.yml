site_name: fleettrain
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [tools/docs/hooks.py]

theme:
  name: material
  font: false  # the default fonts would come from another host
  features: [navigation.sections, content.code.copy, search.highlight]
extra_css: [tools/docs/site.css]
extra:
  generator: false

validation:
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

not_in_nav: |
  /examples/
  /LICENSE.md

nav:
  - Overview: README.md
  - 中文: README_cn.md
  - docs/getting-started.md
  - Recipes:
      - docs/recipes/pictures.md
      - docs/recipes/text.md
      - docs/recipes/ctr.md
      - docs/recipes/cluster.md
      - docs/recipes/plugin.md
      - docs/recipes/migrating.md
  - Training:
      - docs/batches.md
      - docs/metrics.md
      - docs/steps.md
      - docs/validation.md
      - docs/callbacks.md
      - docs/checkpoints.md
      - docs/configuration.md
  - Data and models:
      - docs/data.md
      - docs/images.md
      - docs/text.md
      - docs/pretrained.md
      - docs/tabular.md
      - docs/ctr-data.md
      - docs/ctr-models.md
      - docs/nightly.md
  - Scaling out:
      - docs/launching.md
      - docs/gpus.md
      - docs/distributed.md
      - docs/parameter-server.md
      - docs/static.md
      - docs/cpu.md
      - docs/performance.md
  - Using a model:
      - docs/prediction.md
      - docs/export.md
  - Reference:
      - docs/api.md
      - docs/troubleshooting.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
