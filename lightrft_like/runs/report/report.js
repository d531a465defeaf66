// Starts the page. It comes last of the report*.js files.

const LONG_SETTING = 30; // characters

// Long settings can look alike, so what lies between their shared start and their shared end is set in bold.
function stressDifferences(row) {
  const cells = [...row.querySelectorAll("td")];
  const texts = cells.map((cell) => cell.textContent);
  if (!texts.some((text) => text.length > LONG_SETTING)) return;
  const start = sharedStart(texts);
  const tail = sharedEnd(texts.map((text) => text.slice(start)));
  cells.forEach((cell, index) => {
    const text = texts[index];
    const end = text.length - tail;
    cell.replaceChildren(text.slice(0, start), make("b", {}, text.slice(start, end)), text.slice(end));
  });
}

document.querySelectorAll(".verdict .run").forEach((node, run) => node.style.setProperty("--colour", colour(run)));
document.querySelectorAll("#differences tr").forEach(stressDifferences);
showCurves();
if (form) showSamples();
