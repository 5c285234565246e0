// Plotly neither wraps a title nor stays legible on a phone. So a figure keeps a least width, and is scaled to fit.
const LETTER_WIDTH = 8.2, LINE_HEIGHT = 21;

function wrapped(text, letters) {
  const lines = [""];
  for (const word of text.split(/(?<=[ /])/)) {
    if (lines.at(-1) && (lines.at(-1) + word).length > letters) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines;
}

// A legend above the plot takes more rows when it is narrow, and would grow over the title.
async function clearTitle(plot) {
  const { legend } = plot.layout, title = plot.querySelector(".gtitle"), box = plot.querySelector(".legend");
  if (legend?.yanchor !== "bottom" || !title || !box) return;
  const top = 30 + title.getBBox().height + box.getBBox().height;
  if (top <= 80 && !plot.firstHeight) return;
  plot.firstHeight ??= plot.offsetHeight;
  const height = plot.firstHeight + Math.max(top - 80, 0);
  plot.style.height = `${height}px`;
  await Plotly.relayout(plot, { "margin.t": top, "title.y": 1 - 22 / height, "title.yanchor": "top" });
  await Plotly.Plots.resize(plot);
}

async function fit(frame) {
  const plot = frame.querySelector(".plotly-graph-div"), sheet = frame.firstElementChild;
  sheet.style.transform = "";  // Plotly measures its labels as it draws, and a scale would mislead it.
  const width = plot.offsetWidth;
  if (plot.querySelector(".main-svg").clientWidth !== width) await Plotly.Plots.resize(plot);
  plot.wholeTitle ??= plot.layout.title?.text ?? "";
  if (!plot.wholeTitle.includes("<")) {  // A title with markup has been laid out by its author.
    const lines = wrapped(plot.wholeTitle, (width - 30) / LETTER_WIDTH), text = lines.join("<br>");
    if (text !== (plot.layout.title?.text ?? "")) {
      const top = 80 + LINE_HEIGHT * Math.max(lines.length - 2, 0);
      const place = { "title.y": 1 - 22 / plot.offsetHeight, "title.yanchor": "top", "margin.t": top };
      await Plotly.relayout(plot, { "title.text": text, ...place });
    }
  }
  await clearTitle(plot);
  const scale = Math.min(1, frame.clientWidth / width);
  sheet.style.transform = `scale(${scale})`;
  frame.style.height = `${plot.offsetHeight * scale}px`;
}

let fitted;

async function fitAll() {
  if (fitted === innerWidth) return;  // A phone's address bar changes the height while it scrolls.
  const width = (fitted = innerWidth);
  await Promise.all([...document.querySelectorAll("figure")].map(fit));
  document.body.dataset.fitted = width;
}

addEventListener("load", fitAll);
addEventListener("resize", fitAll);
