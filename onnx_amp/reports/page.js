// Lists the plan's nodes. Only a page of matches is ever in the document, whatever the size of the graph.
"use strict";
const FIRST_PAGE = 5;
const PAGE = 100;
const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const nodes = plan.rows.map(([name, op, type, reason]) => {
  const cells = [name, op, type, plan.reasons[reason]];
  return { cells, wide: type === "FP32", text: cells.join(" ").toLowerCase() };
});
const body = byId("nodes").tBodies[0];
let matches = [];

function showMore(count) {
  for (const node of matches.slice(body.rows.length, body.rows.length + count)) {
    const row = body.insertRow();
    for (const cell of node.cells) row.insertCell().textContent = cell;
  }
  byId("found").textContent = `${body.rows.length.toLocaleString("en")} of ${matches.length.toLocaleString("en")}`;
  byId("more").hidden = body.rows.length === matches.length;
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const every = byId("every").checked;
  matches = nodes.filter((node) => (every || node.wide) && words.every((word) => node.text.includes(word)));
  body.replaceChildren();
  showMore(words.length ? PAGE : FIRST_PAGE);
}

byId("search").addEventListener("input", search);
byId("every").addEventListener("change", search);
byId("more").addEventListener("click", () => showMore(PAGE));
search();
