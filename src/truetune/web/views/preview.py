"""What the Check button shows: the trained tokens, the data's problems and the memory plan."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from truetune import api, console
from truetune.config import Settings
from truetune.core.tree import TokenPath, Tree
from truetune.data.images.files import read_bytes
from truetune.web.confine import images_inside
from truetune.web.folders import Folders
from truetune.web.views import markup
from truetune.web.views.images import thumbnail
from truetune.web.views.wording import facts, for_page

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.planning.planner import Plan

_EXAMPLES = 3
_IMAGES = 4  # of an example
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
_NO_LESSON = "With 0 passes over the data, the model learns nothing", "This run would only measure it, as it is now."
_LEGENDS = {
    "grpo": "These are the prompts. It learns from the answers that it writes to them.",
    "reward": "It reads each chat, and gives its score at the <mark>highlighted token</mark>.",
    "distill": "It learns to predict the <mark>highlighted text</mark> as its teacher does. It only reads the rest.",
}
_LEGEND = "It learns to write the <mark>highlighted text</mark>{}. It only reads the rest."
_AVOIDED = ', and to avoid the <mark class="avoided">text that is struck out</mark>'


def preview(settings: Settings, folders: Folders, said: Sequence[str] = ()) -> str:
    """`said` has the notices from reading the form."""
    with console.recorded_notices() as notices, images_inside(folders):
        inspection = api.inspect(settings)
        if inspection.fault:
            return markup.message(
                "bad", *(for_page(line, folders) for line in (inspection.fault, *inspection.problems()))
            )
        try:
            plan = _plan(api.plan(settings), folders)
        except Exception as error:  # the data's preview is still worth showing
            plan, verdict = (
                "",
                markup.message("bad", "This cannot be trained yet", for_page(markup.cause(error), folders)),
            )
        else:
            lesson = _LESSONS.get(inspection.objective, _PREFERENCE_LESSON)
            verdict = markup.message("good", lesson) if settings.trains else markup.message("warn", *_NO_LESSON)
        examples = "".join(_examples(inspection, folders))
    summary = inspection.summary
    counts = {
        "rows": summary.rows,
        "kept": summary.kept,
        "cut short": summary.truncated,
        "held back": summary.held_out,
    }
    counts |= {} if inspection.objective == "grpo" else {"trained tokens": summary.trained_tokens}
    counts |= {"images": summary.images} if summary.images else {}
    problems = [for_page(line, folders) for line in dict.fromkeys([*said, *inspection.problems(), *notices])]
    return "".join(
        [
            verdict,
            markup.metric_cards((label, f"{count:,}") for label, count in counts.items()),
            markup.message("warn", "Worth a look", *problems) if problems else "",
            plan,
            markup.card("What the model sees", examples),
        ]
    )


def _plan(plan: "Plan", folders: Folders) -> str:
    verdict = "It should fit in memory" if plan.fits else "It will probably not fit in memory"
    rows = facts(plan.lines(), folders)
    gist = [f"{label.capitalize()}: {value}" for label, value in rows if label in ("peak memory", "steps", "rewards")]
    advice = [for_page(line, folders) for line in plan.advice]
    summary = markup.message("good" if plan.fits else "bad", verdict, *gist, *advice)
    return summary + markup.folded("The plan in full", markup.table(rows))


def _examples(inspection: "Inspection", folders: Folders) -> Iterator[str]:
    examples, objective = inspection.examples(_EXAMPLES), inspection.objective
    trees = [inspection.train[index] for index in range(len(examples))]
    avoids = any(_is_avoided(tree, path, objective) for tree in trees for path in tree.paths)
    yield f'<p class="hint">{_LEGENDS.get(objective, _LEGEND.format(_AVOIDED * avoids))}</p>'
    for tree, (origin, sequences) in zip(trees, examples, strict=True):
        paired = any(path.branch for path in tree.paths)
        for path, spans in zip(tree.paths, sequences, strict=True):
            title = (", rejected" if path.branch else ", chosen") if paired else _LABELS[tree.desirable]
            mark = '<mark class="avoided">' if _is_avoided(tree, path, objective) else "<mark>"
            pieces = (f"{mark}{_clipped(text)}</mark>" if trained else _clipped(text) for text, trained in spans)
            yield f"<h4>{markup.text(folders.short(origin) + title)}</h4>"
            yield from (thumbnail(read_bytes(span.image.source)) for span in path.images[:_IMAGES])
            yield f'<div class="tokens">{"".join(pieces)}</div>'


def _is_avoided(tree: Tree, path: TokenPath, objective: str) -> bool:
    return objective not in _LEGENDS and (bool(path.branch) or tree.desirable is False)


def _clipped(text: str) -> str:
    if (hidden := len(text) - _LONGEST_SPAN) < _LONGEST_SPAN // 4:
        return markup.text(text)
    start, end = markup.text(text[: _LONGEST_SPAN // 2]), markup.text(text[-_LONGEST_SPAN // 2 :])
    return f"{start}<i> … {hidden:,} more characters … </i>{end}"
