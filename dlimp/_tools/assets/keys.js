// Gives each key to the player, the list, or the control that has the focus.

// The keys that a control needs for itself, if it was reached by Tab.
const OWN_KEYS = {
  "select": [" ", "m", "arrowleft", "arrowright", "arrowup", "arrowdown"],
  "button, summary, [type=checkbox]": [" "],
  "#step, #instructions, dd": ["arrowup", "arrowdown"],
};

function listenToKeys(list, player) {
  // A click leaves the focus on its control too, but that does not ask for the keys.
  let wasClicked = false;
  addEventListener("pointerdown", () => { wasClicked = true; }, { capture: true });

  function stepBy(move) {
    player.setPlaying(false);
    player.seek(player.step + move);
  }
  const actions = new Map(Object.entries({
    "arrowleft": () => stepBy(-1),
    "arrowright": () => stepBy(1),
    "arrowup": () => list.moveFrom(list.current, -1),
    "arrowdown": () => list.moveFrom(list.current, 1),
    " ": () => player.setPlaying(list.selectFocused() || !player.isPlaying),
    "m"() {
      list.selectFocused();
      byId("mark").click();
    },
  }));

  document.onkeydown = (event) => {
    const { target } = event;
    const key = event.key.toLowerCase();
    if (key === "tab" && !event.altKey) wasClicked = false;
    if (event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey || target.id === "search") return;
    if (key === "enter") list.selectFocused();
    if (!actions.has(key)) return;
    // A legend is a list too, so up and down go through it even after a click.
    if (target.type === "radio" && ["arrowup", "arrowdown"].includes(key)) return;
    if (Object.entries(OWN_KEYS).some(([selector, keys]) => target.matches(selector) && keys.includes(key))) {
      if (!wasClicked) return;
      // Some controls act as the key is released, whatever became of its press.
      target.blur();
    }
    event.preventDefault();
    // A held Space or M would flicker between its two states.
    if (!event.repeat || key.startsWith("arrow")) actions.get(key)();
  };
}
