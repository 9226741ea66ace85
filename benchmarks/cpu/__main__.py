"""Times integer inference on CPU against the fastest exact peers.

    python -m benchmarks.cpu [suite ...] [--only SUBSTRING] [--tables FILE] [--chart FILE]

Times are in milliseconds, and a ratio is the fastest exact peer's time over qjax's. "Ceiling" is
the share of what the CPU can do at best; it counts the plain algorithm's multiply-accumulates, so
Winograd can pass 100%. "First call" is in seconds, and includes compilation.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks import timing
from benchmarks.cpu import ceilings, convolutions, finn, models, operators, portable

SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        convolutions.int8,
        convolutions.int8_random,
        convolutions.low_bit,
        convolutions.low_bit_random,
        convolutions.binary,
        models.tflite_64,
        models.tflite_1,
        portable.portable,
        finn.thresholds,
        finn.qonnx,
        operators.operators,
    )
}


def measure(name, case, rounds):
    """The case's ratio, and its row of the table as a dictionary."""
    compiling = case.check()
    inexact = {f"{peer} (inexact)": call for peer, call in case.inexact.items()}
    times = timing.compare({"qjax": case.ours, **case.peers, **inexact}, rounds)
    ratio = min(times[peer] for peer in case.peers) / times["qjax"]
    row = {"case": name, "ratio": f"{ratio:.2f}", "ceiling": ceilings.share(case, times["qjax"])}
    row |= {contender: f"{float(f'{1e3 * seconds:.3g}'):g}" for contender, seconds in times.items()}
    return ratio, row | {"first call": f"{compiling:.1f}"}


def draw(path, ratios):
    """A bar for each suite's geometric mean, and a dot for each of its cases."""
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7.5, 0.42 * len(ratios) + 1.2), layout="constrained")
    means = [statistics.geometric_mean(each) for each in ratios.values()]
    labels = [f"{name}: {mean:.1f}×" for name, mean in zip(ratios, means, strict=True)]
    axes.barh(labels, [mean - 1 for mean in means], 0.6, left=1, color="#7fb2e5")
    for row, cases in enumerate(ratios.values()):
        axes.plot(cases, [row] * len(cases), ".", color="#1b3a57", markersize=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel=f"Speed-up over the fastest exact peer\n{timing.machine()}")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tables", type=Path, help="write the tables to this Markdown file")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this .svg or .png file")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")

    sections, ratios = [timing.machine()], {}
    print(sections[0])
    for suite in map(SUITES.get, arguments.suites or SUITES):
        cases = {name: build for name, build in suite().items() if arguments.only in name}
        results = []
        for name, build in cases.items():
            try:
                results.append(measure(name, build(), arguments.rounds))
            except FileNotFoundError as error:
                print(f"Skipped {name}: {error}")
        if not results:
            continue
        own, rows = zip(*results, strict=True)
        ratios[suite.__doc__] = own
        header = list(dict.fromkeys(column for row in rows for column in row))
        table = timing.markdown(header, [[row.get(each, "") for each in header] for row in rows])
        summary = f"Geometric mean {statistics.geometric_mean(own):.2f}×, lowest {min(own):.2f}×."
        sections.append(f"### {suite.__doc__}\n\n{table}\n\n{summary}")
        print(f"\n{sections[-1]}", flush=True)
    if arguments.tables:
        arguments.tables.write_text("\n\n".join(sections) + "\n")
    if arguments.chart:
        draw(arguments.chart, ratios)


if __name__ == "__main__":
    main()
