// A vote by key, as in the arena.
document.addEventListener("keydown", (event) => {
  if (event.repeat || event.altKey || event.ctrlKey || event.metaKey) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const pressed = buttons.find((button) => button.getAttribute("aria-keyshortcuts").split(" ").includes(event.key));
  if (!pressed) return;
  event.preventDefault();
  pressed.click();
});
