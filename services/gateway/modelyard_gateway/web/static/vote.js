// A vote by key. A key that is meant for something else casts none, and neither does one on replies that cannot be seen.

function isInSight(element) {
  const { top, bottom, height } = element.getBoundingClientRect();
  return height > 0 && bottom > 0 && top < innerHeight;
}

document.addEventListener("keydown", (event) => {
  if (event.repeat || event.altKey || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, select")) return;
  // With an arrow, Shift selects text. Some keyboards need it for a digit.
  if (event.shiftKey && event.key.startsWith("Arrow")) return;
  const buttons = [...document.querySelectorAll(".votes [aria-keyshortcuts]")];
  const pressed = buttons.find((button) => button.getAttribute("aria-keyshortcuts").split(" ").includes(event.key));
  if (!pressed || !isInSight(pressed.closest(".duel"))) return;
  event.preventDefault();
  pressed.click();
});
