// Entry point of the case page. Navigation replaces the #case element, which is several times faster than a page load.
// All per-case state belongs to #case and is recreated with it, so that none carries over to the next patient.

import { configureClaimRenewal } from "./claim.js";
import { createMaskEditor } from "./mask-editor.js";
import { initializePriorStudies } from "./prior-studies.js";
import { showSaveNotice } from "./save-notice.js";
import { sendGet, sendPost, waitForPendingPosts } from "./session.js";
import { initializeVerdictForm } from "./verdict.js";
import { createViewer } from "./viewer.js";

const NOTICE_DURATION_MS = 8000;
const SCROLL_PAGE_FRACTION = 0.8;
const TEXT_CONTROLS = "textarea, input[type=text]";
const UNKNOWN_SIDE_MESSAGE = "This photograph has no side. Press / to assign it to an eye, or R or L to grade one.";

let currentCase;

function waitForPaint() {
  return new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}

async function initializeCase(root) {
  const caseView = JSON.parse(root.querySelector("#data").textContent);
  const form = initializeVerdictForm(root, () => navigateFromCase(root, root.dataset.next));
  const viewer = createViewer(root, caseView);
  const caseState = { root, viewer, form, editor: null };
  currentCase = caseState;
  root.querySelector("#help").onclick = () => document.querySelector("#keys").showModal();
  root.querySelector("#skip").onclick = () => navigateFromCase(root, root.dataset.skip);
  root.querySelector("#leave").onclick = (event) => leaveCase(root, event);
  const notice = showSaveNotice(root);
  setTimeout(() => (notice.hidden = true), NOTICE_DURATION_MS);
  const renewClaim = configureClaimRenewal(root);

  await viewer.loaded;
  caseState.editor = createMaskEditor(root, viewer);
  await waitForPaint();
  if (root.inert) return;
  root.dataset.ready = Date.now();
  initializePriorStudies(root, caseView, viewer.updateLayout);
  await renewClaim();
  root.dataset.claimRenewed = "";
}

/** Releases the claim and follows the link. A link that opens in another tab keeps the claim. */
async function leaveCase(root, event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { href } = event.currentTarget;
  root.inert = true;
  await sendPost(`${root.dataset.case}/release`).catch(() => {});
  location.assign(href);
}

function scrollSidebar(root, pageCount) {
  const sidebar = root.querySelector(".facts");
  sidebar.scrollBy(0, pageCount * SCROLL_PAGE_FRACTION * sidebar.clientHeight);
}

/** Returns the #case element of the page at `url` (null on any other page), and the URL after redirects. */
async function fetchCase(url) {
  const response = await sendGet(url);
  const root = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("#case");
  return { root, finalUrl: response.url };
}

async function navigateFromCase(previousRoot, url) {
  if (previousRoot.inert) return;
  previousRoot.inert = true;
  await waitForPendingPosts();
  const { root, finalUrl } = await fetchCase(url).catch(() => ({ finalUrl: url }));
  if (root?.dataset.servedAs !== previousRoot.dataset.servedAs) return location.assign(finalUrl);
  previousRoot.replaceWith(root);
  const persistentInputs = previousRoot.querySelectorAll("[data-kept]");
  root.querySelectorAll("[data-kept]").forEach((input, index) => (input.checked = persistentInputs[index].checked));
  currentCase.viewer.close();
  history.pushState(null, "", finalUrl);
  await initializeCase(root);
}

/** Runs the action bound to `key`. Returns false if there is none. */
function dispatchShortcut(key, event) {
  const { root, viewer, form } = currentCase;
  const keyHandlers = {
    ...viewer.keyHandlers,
    enter: () => event.repeat || form.requestSubmit(),
    pageup: () => scrollSidebar(root, -1),
    pagedown: () => scrollSidebar(root, 1),
  };
  if (Object.hasOwn(keyHandlers, key)) {
    keyHandlers[key](event);
    return true;
  }
  const candidates = [...root.querySelectorAll(`[data-key="${CSS.escape(key)}"]`)];
  const control = candidates.find((candidate) => !candidate.closest(".eye:not(.active)"));
  if (!control && candidates.length) form.querySelector(".fault").textContent = UNKNOWN_SIDE_MESSAGE;
  if (control?.matches(TEXT_CONTROLS)) control.focus();
  else if (!event.repeat) control?.click();
  return candidates.length > 0;
}

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  // A control of a closed dialog keeps the focus until the next frame, and would consume the key.
  if (event.target.closest("dialog:not([open])")) event.target.blur();
  const target = document.activeElement;
  const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (currentCase.root.inert || document.querySelector("dialog[open]")) return;
  const diseaseList = document.querySelector(".diseases:popover-open");
  if (diseaseList) {
    if (key !== "escape" && key !== "enter") return;
    event.preventDefault();
    diseaseList.hidePopover();
    return document.activeElement.blur();
  }
  const isScrollKey = key.startsWith("arrow") && target.matches(".facts:focus-visible");
  if (!isScrollKey && !target.matches(TEXT_CONTROLS) && currentCase.editor?.handleKey(key, event)) return event.preventDefault();
  if (key === "escape") return target.blur();
  if (key === "enter" && hasModifier) return event.repeat || currentCase.form.requestSubmit();
  if (hasModifier || target.matches(TEXT_CONTROLS) || (key === "enter" && target.matches("a, button"))) return;
  if (!isScrollKey && dispatchShortcut(key, event)) event.preventDefault();
});

// A button that retained focus after a mouse click would consume the Enter key that saves the verdict.
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
addEventListener("popstate", () => {
  currentCase.root.inert = true;
  location.reload();
});

initializeCase(document.querySelector("#case"));
