"""Results as the Markdown rows of docs/performance.md."""

HEADER = "| Work | Side | Seconds | Ratio | Target | Also measured |\n" + "|---" * 6 + "|"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def row(*cells):
    return f"| {' | '.join(cells)} |"


def lines(results):
    """The rows of one comparison, which names its work once."""
    for index, result in enumerate(results):
        figures, (low, high) = dict(result["figures"]), result["spread"]
        seconds = number(figures.pop("seconds"))
        if low < high:
            seconds += f" ({number(low)}-{number(high)})"
        ratio, target = result["ratio"], result["target"]
        others = [f"{name.replace('_', ' ')} {number(value)}" for name, value in figures.items()]
        others += [f"**differs in {name}**" for name in result["differs"]]
        yield row(
            "" if index else result["work"],
            result["side"],
            seconds,
            f"{ratio:.2f}x" if ratio else "",
            f"{target:g}x" + ", **missed**" * (ratio < target) if ratio and target else "",
            ", ".join(others),
        )
