// Edits a textarea[data-list] as rows, one for each line. The textarea stays what the form sends.

function button(text, label, click) {
  return Object.assign(document.createElement("button"), { type: "button", textContent: text, ariaLabel: label, onclick: click });
}

// Shows what the textarea holds now. `firstRows` gives the lines that an empty list starts from.
export function showAsRows(area, firstRows = () => "") {
  const noun = area.dataset.list, list = document.createElement("div");
  const inputs = () => [...list.querySelectorAll("input")];
  const add = button(`Add a ${noun}`, null, () => {
    if (!inputs().length) addRows(firstRows());
    addRow("").focus();
    changed();
  });

  function changed() {
    area.value = inputs().map((input) => input.value).filter(Boolean).join("\n");
    area.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function addRow(value, before = add) {
    const row = document.createElement("div"), input = document.createElement("input");
    Object.assign(input, { value, ariaLabel: `A ${noun}`, placeholder: area.placeholder, autocapitalize: "off", spellcheck: false });
    for (const name of ["aria-invalid", "aria-describedby"]) if (area.hasAttribute(name)) input.setAttribute(name, area.getAttribute(name));
    input.oninput = changed;
    input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      addRow("", row.nextSibling).focus();
    };
    row.append(input, button("×", `Remove this ${noun}`, () => {
      row.remove();
      add.focus();
      changed();
    }));
    before.before(row);
    return input;
  }

  const addRows = (text) => text.split("\n").filter(Boolean).forEach((line) => addRow(line));
  list.className = "list";
  list.append(add);
  addRows(area.value);
  area.parentElement.querySelector(".list")?.remove();
  area.hidden = true;
  area.after(list);
}
