"""What the Check button shows: the trained tokens, the data's problems and the memory plan."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from truetune import api
from truetune.config import RunConfig
from truetune.core.tree import TokenPath, Tree
from truetune.data.images.files import read_bytes
from truetune.errors import notice_of
from truetune.notices import Notice, recorded_notices
from truetune.objectives import Objective, objective_class
from truetune.web.confine import images_inside
from truetune.web.folders import Folders
from truetune.web.runs import Runs
from truetune.web.views import markup
from truetune.web.views.wording import facts, for_page

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection, Span
    from truetune.planning.planner import Plan

_EXAMPLES = 3
_IMAGES = 4  # of an example
_LONGEST_SPAN = 600
_NO_LESSON = ("With 0 passes over the data, the model learns nothing", "This run would only measure it, as it is now.")
_GIST_OF_PLAN = ("peak memory", "steps", "rewards")


def preview(config: RunConfig, runs: Runs, said: Sequence[Notice] = ()) -> str:
    """Read the data and plan the run, and show both. `said` has the notices from reading the form."""
    folders = runs.folders
    with recorded_notices() as notices, images_inside(folders):
        inspection = api.inspect(config)
        if inspection.fault:
            return markup.message("bad", folders.short(inspection.fault), *for_page(inspection.notices, folders))
        try:
            plan = api.plan(config)
        except Exception as error:  # the data's preview is still worth showing
            verdict = markup.message("bad", "This cannot be trained yet", *for_page([notice_of(error)], folders))
            details = ""
        else:
            verdict, details = _verdict_and_plan(plan, inspection, config, runs)
        examples = "".join(_examples(inspection, folders))
    parts = [verdict, _counts(inspection)]
    problems = for_page([*said, *inspection.notices, *notices], folders)
    if problems:
        parts.append(markup.message("warn", "Worth a look", *problems))
    return "".join([*parts, details, markup.card("What the model sees", examples)])


def _verdict_and_plan(plan: "Plan", inspection: "Inspection", config: RunConfig, runs: Runs) -> tuple[str, str]:
    rows = facts(plan.lines(), runs.folders)
    gist = [f"{label.capitalize()}: {value}" for label, value in rows if label in _GIST_OF_PLAN]
    in_full = markup.folded("The plan in full", markup.table(rows))
    if not runs.will_fit(plan):
        advice = for_page(plan.changes, runs.folders)
        return markup.message("bad", "It will not fit in memory, so it cannot be trained yet", *gist, *advice), in_full
    verdict = markup.message("warn", *_NO_LESSON)
    if config.trains:
        verdict = markup.message("good", objective_class(inspection.objective).lesson)
    if plan.fits:
        fit = "It should fit in memory"
    else:
        fit = "It should fit in memory, once the runs before it have ended"
    return verdict, markup.message("good", fit, *gist) + in_full


def _counts(inspection: "Inspection") -> str:
    summary = inspection.summary
    counts = {"rows": summary.rows, "kept": summary.kept, "cut short": summary.truncated, "held back": summary.held_out}
    if not objective_class(inspection.objective).learns_from_rewards:
        counts["trained tokens"] = summary.trained_tokens
    if summary.labels:
        counts["labels"] = len(summary.labels)
    if summary.images:
        counts["images"] = summary.images
    return markup.metric_cards((label, f"{count:,}") for label, count in counts.items())


def _examples(inspection: "Inspection", folders: Folders) -> Iterator[str]:
    objective = objective_class(inspection.objective)
    examples = inspection.examples(_EXAMPLES)
    trees = [inspection.train[index] for index in range(len(examples))]
    yield _legend(objective, any(_is_avoided(tree, path, objective) for tree in trees for path in tree.paths))
    for tree, (origin, sequences) in zip(trees, examples, strict=True):
        for path, spans in zip(tree.paths, sequences, strict=True):
            yield f"<h4>{markup.text(folders.short(origin) + _kind_of_answer(tree, path))}</h4>"
            for span in path.images[:_IMAGES]:
                yield markup.thumbnail(read_bytes(span.image.source))
            yield _tokens(spans, _is_avoided(tree, path, objective))


def _legend(objective: type[Objective], has_avoided_text: bool) -> str:
    if objective.legend:
        html = re.sub(r"highlighted \w+", r"<mark>\g<0></mark>", markup.text(objective.legend))
    else:
        if has_avoided_text:
            avoided = ', and to avoid the <mark class="avoided">text that is struck out</mark>'
        else:
            avoided = ""
        html = f"It learns to write the <mark>highlighted text</mark>{avoided}. It only reads the rest."
    return f'<p class="hint">{html}</p>'


def _kind_of_answer(tree: Tree, path: TokenPath) -> str:
    if any(other.branch for other in tree.paths):
        return ", rejected" if path.branch else ", chosen"
    if tree.desirable is None:
        return ""
    if tree.desirable:
        return ", a good answer"
    return ", a bad answer"


def _is_avoided(tree: Tree, path: TokenPath, objective: type[Objective]) -> bool:
    return not objective.legend and (bool(path.branch) or tree.desirable is False)


def _tokens(spans: Sequence["Span"], is_avoided: bool) -> str:
    mark = '<mark class="avoided">' if is_avoided else "<mark>"
    pieces = [f"{mark}{_clipped(text)}</mark>" if is_trained else _clipped(text) for text, is_trained in spans]
    return f'<div class="tokens">{"".join(pieces)}</div>'


def _clipped(text: str) -> str:
    hidden = len(text) - _LONGEST_SPAN
    if hidden < _LONGEST_SPAN // 4:
        return markup.text(text)
    start = markup.text(text[: _LONGEST_SPAN // 2])
    end = markup.text(text[-_LONGEST_SPAN // 2 :])
    return f"{start}<i> … {hidden:,} more characters … </i>{end}"
