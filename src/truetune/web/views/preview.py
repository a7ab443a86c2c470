"""What the Check button shows: the trained tokens, the data's problems and the memory plan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from truetune import api, console
from truetune.settings import Settings
from truetune.web.confine import images_inside
from truetune.web.folders import Folders
from truetune.web.views import markup

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection

_EXAMPLES = 3
_LONGEST_SPAN = 600
_LESSONS = {
    "pretrain": "The model will learn to continue text like yours.",
    "sft": "The model will learn to answer as your examples do.",
    "grpo": "The model will answer each prompt several times, and learn from its better answers.",
    "reward": "The model will learn to score the chosen answers above the rejected ones.",
    "distill": "The model will learn to predict each token as its teacher does.",
    "kto": "The model will learn to give more answers like the good ones, and fewer like the bad.",
}
_LABELS = {None: "", True: ", a good answer", False: ", a bad answer"}
_PREFERENCE_LESSON = "The model will learn to prefer the chosen answers to the rejected ones."


def preview(settings: Settings, folders: Folders) -> str:
    with console.recorded_notices() as notices, images_inside(folders):
        inspection = api.inspect(settings)
        if inspection.fault:
            return markup.message("bad", *map(folders.short, [inspection.fault, *inspection.problems()]))
        plan = _plan(settings, folders)
    summary = inspection.summary
    counts = {
        "rows": summary.rows,
        "kept": summary.kept,
        "cut short": summary.truncated,
        "held back": summary.held_out,
        "trained tokens": summary.trained_tokens,
    }
    counts |= {"images": summary.images} if summary.images else {}
    problems = list(map(folders.short, dict.fromkeys([*inspection.problems(), *notices])))
    return "".join(
        [
            markup.message("good", _LESSONS.get(inspection.objective, _PREFERENCE_LESSON)),
            markup.metric_cards((label, f"{count:,}") for label, count in counts.items()),
            markup.message("warn", "Worth a look", *problems) if problems else "",
            plan,
            markup.card("What the model sees", "".join(_examples(inspection, folders))),
        ]
    )


def _plan(settings: Settings, folders: Folders) -> str:
    try:
        plan = api.plan(settings)
    except Exception as error:  # the data's preview is still worth showing
        return markup.message("bad", "This run cannot be planned", folders.short(markup.cause(error)))
    verdict = "It should fit in memory" if plan.fits else "It will probably not fit in memory"
    rows = [(label, folders.short(value)) for label, value in plan.lines()]
    gist = [f"{label.capitalize()}: {value}" for label, value in rows if label in ("peak memory", "steps")]
    summary = markup.message("good" if plan.fits else "bad", verdict, *gist, *plan.advice)
    return summary + markup.folded("The plan in full", markup.table(rows))


def _examples(inspection: "Inspection", folders: Folders) -> Iterator[str]:
    yield '<p class="hint">It learns to write the <mark>highlighted text</mark>. It only reads the rest.</p>'
    for index, (origin, sequences) in enumerate(inspection.examples(_EXAMPLES)):
        tree = inspection.train[index]
        paired = any(path.branch for path in tree.paths)
        for path, spans in zip(tree.paths, sequences, strict=True):
            title = (", rejected" if path.branch else ", chosen") if paired else _LABELS[tree.desirable]
            pieces = (f"<mark>{_clipped(text)}</mark>" if trained else _clipped(text) for text, trained in spans)
            yield f'<h4>{markup.text(folders.short(origin) + title)}</h4><div class="tokens">{"".join(pieces)}</div>'


def _clipped(text: str) -> str:
    if (hidden := len(text) - _LONGEST_SPAN) < _LONGEST_SPAN // 4:
        return markup.text(text)
    start, end = markup.text(text[: _LONGEST_SPAN // 2]), markup.text(text[-_LONGEST_SPAN // 2 :])
    return f"{start}<i> … {hidden:,} more characters … </i>{end}"
