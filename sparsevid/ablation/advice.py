"""Which setting to use, on what that rests, and the next step if there is none."""

from typing import NamedTuple

import yaml

from ..generation.renderer import DENSE
from ..recipes.config_files import config_values
from .results import CONFIDENCE, Outcome, Results, gain_over_cache
from .sweep import Sweep


class Advice(NamedTuple):
    answer: str
    reason: str
    best: Outcome | None = None


def advise(results: Results, min_psnr: float) -> Advice:
    if not results.outcomes:
        return Advice("No recommendation: other versions made all these results.", "Run the sweep again for one.")
    complete = [outcome for outcome in results.outcomes if outcome.is_complete]
    if not complete:
        return Advice("No recommendation: every setting has a failed or missing run.", "Mend that, and run again.")
    skipping = [outcome for outcome in complete if outcome.work < 1]
    if not skipping:
        reasons = ", ".join(dict.fromkeys(reason for outcome in complete for reason in outcome.dense_reasons))
        answer = f"No recommendation: no setting ran sparse or cached ({reasons or 'nothing was skipped'})."
        return Advice(answer, "Try a larger video or a higher --tolerance, or --min-tokens 0 to run sparse regardless.")
    good = [outcome for outcome in skipping if outcome.worst_psnr >= min_psnr]
    if not good:
        nearest = max(outcome.worst_psnr for outcome in skipping)
        return Advice(
            f"No setting reaches {min_psnr:g} dB in its worst video; the best has {nearest:.1f}.",
            "Try a lower --tolerance, or --dense-above model. A video can differ from dense and look as good: "
            "if these do, run again with --report-only and a lower --min-psnr.",
        )
    if faster := [outcome for outcome in good if outcome.interval and outcome.interval.low > 1]:
        return _fastest(max(faster, key=lambda outcome: outcome.speedup), results, min_psnr)
    if unsure := [outcome for outcome in good if not outcome.interval or outcome.interval.high >= 1]:
        return _least_work(min(unsure, key=lambda outcome: outcome.work), min_psnr)
    return Advice(
        f"Stay with dense attention: each setting at {min_psnr:g} dB or more is slower here.",
        "Larger videos gain more, and so does a higher --tolerance.",
    )


def _fastest(best: Outcome, results: Results, min_psnr: float) -> Advice:
    reason = f"It is the fastest setting at {min_psnr:g} dB or more. {_timings(best)}."
    if (own := gain_over_cache(best, results.outcomes)) is not None:
        reason += f" The cache alone gives {best.speedup / own:.2f}x, and sparsity {own:.2f}x on top."
    answer = f"Use {best.variant.label}: {best.speedup:.2f}x as fast end to end, at {best.worst_psnr:.1f} dB or more."
    return Advice(answer, reason, best)


def _least_work(best: Outcome, min_psnr: float) -> Advice:
    return Advice(
        f"Use {best.variant.label}: {best.work:.0%} of attention's work, at {best.worst_psnr:.1f} dB or more.",
        f"This rests on the work, which is the least at {min_psnr:g} dB or more, and not on the time. "
        f"{_timings(best)}, which cannot tell a gain from chance. Run the same command again to add timings.",
        best,
    )


def _timings(outcome: Outcome) -> str:
    if outcome.interval is None:
        return f"Its one timing shows {outcome.speedup:.2f}x"
    return f"Its {len(outcome.pairs)} timings put the speed-up at {outcome.interval}, with {CONFIDENCE:.0%} confidence"


def config_text(sweep: Sweep, advice: Advice) -> str:
    assert advice.best is not None
    variant = advice.best.variant
    settings = DENSE if variant.settings.sparsity == 0 else variant.settings
    options = {**vars(sweep.generation.with_absolute_paths()), "seed": None, "cache": variant.cache}
    body = yaml.safe_dump(config_values(options | vars(settings)), sort_keys=False, allow_unicode=True)
    return f"# {advice.answer}\n# {advice.reason}\n{body}"
