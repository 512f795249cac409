// A submission's log: new lines as they come, filtered by level.
import { PACE, keep, tell, update } from "./asking.js";

const card = document.getElementById("log");
if (card) {
  const [lines, level, note] = ["ol", "select", "[role=status]"].map((part) => card.querySelector(part));

  const filter = () => {
    lines.dataset.shows = level.value;
    const isEmpty = ![...lines.children].some((line) => line.offsetParent);
    tell(note, !isEmpty ? "" : lines.children.length ? "No line is of that level." : "Nothing has been logged yet.");
  };

  level.addEventListener("input", filter);
  keep(async () => {
    try {
      const page = await update(`${card.dataset.address}?after=${lines.lastElementChild?.dataset.sequence ?? 0}`);
      const isAtEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 30;
      for (const line of [...page.getElementById("lines").children]) {
        const time = line.querySelector("time");
        time.textContent = new Date(time.dateTime).toLocaleTimeString([], { hourCycle: "h23" });
        lines.append(line);
      }
      filter();
      if (isAtEnd) lines.scrollTop = lines.scrollHeight;
    } catch (error) {
      tell(note, error.message);
    }
  }, PACE);
}
