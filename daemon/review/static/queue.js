// Keyboard navigation of the queue and the search results.

import { showSaveNotice } from "./save-notice.js";

showSaveNotice(document);
document.querySelector("#filters")?.addEventListener("change", (event) => event.currentTarget.submit());

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const caseLinks = [...document.querySelectorAll(".cases td a")];
  const rowOffset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const control = rowOffset
    ? caseLinks[caseLinks.indexOf(document.activeElement) + rowOffset]
    : document.querySelector(`[data-key="${CSS.escape(event.key.toLowerCase())}"]`);
  if (!control) return;
  event.preventDefault();
  if (rowOffset || control.matches("input")) control.focus();
  else control.click();
});
