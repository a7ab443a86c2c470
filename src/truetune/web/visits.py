"""What each browser tab is looking at. It is kept in the server, so that it outlasts a reload."""

from dataclasses import dataclass, field

from truetune.web.conversation import Conversation
from truetune.web.exports import MERGED, Form
from truetune.web.run import ResultKey

_MOST_VISITS = 100


@dataclass
class Visit:
    """The one piece of state that says which run and form are in view.

    Events change it, and the tabs are drawn from it. Long work files its result under the run and form that it was
    started for, and never writes to the page. So a result cannot appear beside another run.
    """

    tab: str = "setup"
    run_name: str | None = None  # as it was chosen or typed; None for the newest
    form: Form = MERGED
    compared: list[str] = field(default_factory=list)
    removing: str | None = None  # the name of the run that Remove has asked about
    messages: dict[str, str] = field(default_factory=dict)  # what became of Watch's buttons: HTML, by the run's name
    conversations: dict[ResultKey, Conversation] = field(default_factory=dict)
    drawn: dict[object, object] = field(default_factory=dict)  # what the browser has been sent, by component


class Visits:
    """The latest visits, by a key that the browser tab keeps."""

    def __init__(self) -> None:
        self._by_key: dict[str, Visit] = {}

    def arrive(self, key: str, visit: Visit) -> None:
        """Register a page that has just loaded. After a reload, it takes up where the earlier page was."""
        earlier = self._by_key.pop(key, None)
        if earlier is not None:
            visit.tab = earlier.tab
            visit.run_name = earlier.run_name
            visit.form = earlier.form
            visit.compared = list(earlier.compared)
            visit.conversations = dict(earlier.conversations)
        self._by_key[key] = visit
        if len(self._by_key) > _MOST_VISITS:
            del self._by_key[next(iter(self._by_key))]
