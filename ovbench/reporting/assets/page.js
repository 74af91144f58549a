const UNITS = { kB: 1e3, MB: 1e6, GB: 1e9 };

function sortValue(text) {
  if (/^(baseline|reference|the same.*|not resolved.*)$/.test(text)) return 1;
  const found = text.match(/^(?:! )?(?:\+-)?([+-]?[\d,]*\.?\d+(?:e[+-]?\d+)?)(?: (kB|MB|GB))?(?:[x%]| |$)/);
  return found ? Number(found[1].replaceAll(",", "")) * (UNITS[found[2]] ?? 1) : text;
}

function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].map((row) => [sortValue(row.cells[header.cellIndex].textContent), row]);
  rows.sort(([a], [b]) => {
    if (a === "" || b === "") return (a === "") - (b === "");
    const areNumbers = typeof a === "number" && typeof b === "number";
    return sign * (areNumbers ? a - b : String(a).localeCompare(String(b), undefined, { numeric: true }));
  });
  for (const [, row] of rows) body.append(row);
}

async function copyScript(button) {
  const script = button.closest("details, .command").querySelector("pre");
  try {
    await navigator.clipboard.writeText(script.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(script);
    button.textContent = "Selected: copy it now";
  }
}

function showOnly(words) {
  for (const part of document.querySelectorAll(".table")) {
    const heading = part.querySelector("h3").textContent;
    const rows = [...part.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const text = `${heading} ${[...row.cells].map((cell) => cell.textContent).join(" ")}`.toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
    part.hidden = rows.every((row) => row.hidden);
  }
}

document.addEventListener("input", ({ target }) => showOnly(target.value.toLowerCase().split(" ")));

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  if (target.matches("td a")) document.querySelector(target.hash).open = true;
  if (target.matches(".copy")) copyScript(target);
});
