"""`nvfp4-rl sensitivity`: from the findings to tables, a verdict and an override file."""

from pathlib import Path
from statistics import correlation

from nvfp4_rl.jobs.sensitivity import Findings, Trial
from nvfp4_rl.precision.budget import by_layer, most_harmed, size_of

_BEYOND_NOISE = 2  # standard errors
_FEWEST_TO_CORRELATE = 3  # layers: two always give 1 or -1


def show_and_write(findings: Findings, whole_layers: bool, output: Path) -> None:
    _show_ranking(findings, whole_layers)
    if findings.layers_alone:
        _show_layers(findings)
    _show_trials(findings)

    verdict = _verdict(findings)
    lines = [f"    - {{match: {weight.label}, format: bf16}}" for weight in findings.listed.kept]
    header = ["# From `nvfp4-rl sensitivity`, most sensitive first.", f"# {verdict}", "precision:"]
    output.write_text("\n".join([*header, "  overrides:" if lines else "  overrides: []", *lines, ""]))
    print(f"\n{verdict}\nWrote {output}. Use it in a new recipe, with `extends: [YOUR_RECIPE, {output}]`.")


def _show_ranking(findings: Findings, whole_layers: bool) -> None:
    harms = findings.harms
    total = sum(harms.values.values()) or 1.0
    width = max(len(weight.label) for weight in harms.sums)
    print(f"Estimated on {harms.tokens.sum():,} tokens, by harm per parameter. ± is a standard error.")
    print(f"{'Projection':<{width}}  {'KL':<18}  Share")
    for weight in most_harmed(harms.values, 1.0, whole_layers):
        harm = harms.of([weight])
        mark = "  bf16" if weight in findings.listed.kept else ""
        print(f"{weight.label:<{width}}  {harm:.1e}   {harm.value / total:5.1%}{mark}")


def _show_layers(findings: Findings) -> None:
    estimated = {layer: findings.harms.of(weights) for layer, weights in by_layer(findings.harms.sums).items()}
    print(f"\nLayer  {'Estimated KL':<19}  Measured with that layer alone quantized")
    for layer, measured in findings.layers_alone.items():
        print(f"{layer:5}  {estimated[layer]:.2e}  {measured:.2e}")
    columns = [[each.value for each in column.values()] for column in (estimated, findings.layers_alone)]
    if len(estimated) >= _FEWEST_TO_CORRELATE and all(len(set(column)) > 1 for column in columns):
        print(f"Rank correlation: {correlation(*columns, method='ranked'):.2f}")


def _show_trials(findings: Findings) -> None:
    trials = {"Nothing": findings.nothing, "The last layers": findings.last_layers, "The list": findings.listed}
    print(f"\nMeasured on {findings.held_out_tokens:,} other tokens:")
    print(f"{'Kept in BF16':<15}  {'Size':>6}  {'KL':<19}  Above the last layers")
    for name, trial in trials.items():
        difference = "" if trial is findings.last_layers else f"  {trial.above_last_layers:.2e}"
        print(f"{name:<15}  {_share(findings, trial):6.1%}  {trial.kl:.2e}{difference}")


def _verdict(findings: Findings) -> str:
    if not findings.listed.kept:
        return "The list is empty, since nothing fits within --budget."
    rule = f"`{{layers: last {len(by_layer(findings.last_layers.kept))}, format: bf16}}`"
    difference = findings.listed.above_last_layers
    if difference.value < -_BEYOND_NOISE * difference.error:
        saved = -difference.value / findings.last_layers.kl.value
        sizes = f"{_share(findings, findings.listed):.1%} in BF16 against {_share(findings, findings.last_layers):.1%}"
        return f"The list leaves {saved:.0%} less KL than {rule}, with {sizes}."
    if difference.value > _BEYOND_NOISE * difference.error:
        return f"There is nothing to gain: the list is worse than {rule}."
    return f"There is nothing to gain that these tokens can show: the list is within the noise of {rule}."


def _share(findings: Findings, trial: Trial) -> float:
    return size_of(trial.kept) / size_of(findings.harms.sums)
