// What Gradio's components do not do themselves.
window.truetune ??= (() => {
  // In a dropdown that takes free text, Enter would take the first suggestion that holds what was typed.
  // Leaving the box keeps the text. A suggestion is taken only after an arrow key has moved to it.
  let movedToSuggestion = false;
  document.addEventListener("keydown", (event) => {
    if (!event.target.matches?.(".typed input") || event.isComposing) return;
    if (event.key === "Enter" && !movedToSuggestion) {
      event.stopPropagation();
      event.target.blur();
    }
    movedToSuggestion = ["ArrowDown", "ArrowUp"].includes(event.key);
  }, true);

  const drawings = new Map();

  return {
    // Gradio applies an event's result when its request returns, which can be after a later event's.
    newest(html) {
      const mark = /^<!--(\d+) ([\d.]+)-->/.exec(html);
      if (!mark) return html;
      const [whole, place, time] = mark;
      if (Number(time) > (drawings.get(place)?.time ?? -1)) {
        drawings.set(place, {time: Number(time), html: html.slice(whole.length)});
      }
      return drawings.get(place).html;
    },

    // Names this browser tab to the server. It outlasts a reload.
    visitKey() {
      sessionStorage.truetuneVisit ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
      return sessionStorage.truetuneVisit;
    },

    // On a narrow screen, a result lies below the button that asks for it.
    reveal(selector) {
      const element = document.querySelector(selector);
      const top = element.getBoundingClientRect().top;
      if (top < 0 || top > window.innerHeight / 2) element.scrollIntoView({block: "start"});
    },

    // The list of runs scrolls by itself, so the chosen one is kept in view. The page stays where it is.
    runList(element, trigger, watch) {
      let shown = null;
      element.addEventListener("click", (event) => {
        const row = event.target.closest("[data-run]");
        if (row) trigger("click", {run: row.dataset.run});
      });
      const showChosen = () => {
        const row = element.querySelector('[aria-pressed="true"]');
        const list = row?.parentElement;
        const now = row && `${row.dataset.run} ${list.clientWidth}`;
        if (!row || now === shown) return;
        shown = now;
        list.scrollLeft = row.offsetLeft - (list.clientWidth - row.offsetWidth) / 2;
      };
      watch("value", showChosen);
      new ResizeObserver(showChosen).observe(element);
    },
  };
})();
