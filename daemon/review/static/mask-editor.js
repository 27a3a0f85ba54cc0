// The editor of lesions and the optic cup. Its state is the verdict form's `mask_edits` field, so it is saved with the
// verdict and kept in its draft.

import { MaskDraft } from "./mask-draft.js";
import { createAddTool, createCupTool, createRejectTool } from "./mask-tools.js";
import { drawCrosshair, drawRejectedLesion } from "./overlay.js";
import { measureDistance } from "./polygons.js";

const MIN_DRAG_CSS_PIXELS = 4;
const FINE_PAN_CSS_PIXELS = 4;
/** The server accepts a request of 100,000 bytes, including the note. */
const MAX_ENCODED_LENGTH = 80_000;
const DIRECTION_BY_KEY = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const STALE_DRAFT_MESSAGE = "The outlines have changed since you edited them, so your unsaved corrections were discarded.";

/** Returns { handleKey }. Call this after the viewer's panes have loaded. */
export function createMaskEditor(root, viewer) {
  const toolbar = root.querySelector("#editor");
  const toggleButton = root.querySelector("#correct");
  const hintElement = toolbar.querySelector(".hint");
  const input = root.querySelector("[name=mask_edits]");
  const toolButtons = [...toolbar.querySelectorAll("[data-tool]")];
  const layerInputs = [...root.querySelectorAll(".layer input")];
  const panes = viewer.currentStudyPanes.filter((pane) => pane.preview && pane.outerIndices);
  const getVisibleLesionLabels = () =>
    layerInputs.filter(({ checked, dataset }) => checked && dataset.group === "lesions").map(({ value }) => value);
  const toolFactories = { reject: () => createRejectTool(getVisibleLesionLabels), add: createAddTool, cup: createCupTool };
  const toolByButton = new Map(toolButtons.map((button) => [button, toolFactories[button.dataset.tool](button.value)]));
  const undoStack = [];
  const redoStack = [];
  const draftByPane = new Map(panes.map((pane) => [pane, new MaskDraft(pane)]));
  let selectedButton = null;
  let showsCrosshair = false;

  const readEdits = () => JSON.parse(input.value || "[]");
  const isEditOf = (pane) => (edits) => edits.photograph_id === pane.photograph.id;

  /** Returns the selected tool, if it can edit `pane`. */
  function getTool(pane) {
    const tool = draftByPane.has(pane) ? toolByButton.get(selectedButton) : null;
    return tool?.needsDisc && !draftByPane.get(pane).discOutline ? null : tool;
  }

  function displayDraft(pane, edits) {
    const draft = new MaskDraft(pane, edits);
    draftByPane.set(pane, draft);
    pane.showEdits(draft.buildEditedPolygons(), draft.describeEdits());
    for (const cell of root.querySelectorAll(`td[data-photograph="${pane.photograph.id}"]`)) {
      cell.classList.toggle("outdated", draft.editedLabels.has(cell.dataset.segment));
    }
  }

  function refreshDisplay() {
    for (const pane of panes) displayDraft(pane, readEdits().find(isEditOf(pane)));
    for (const pane of panes) pane.element.classList.toggle("editable", Boolean(getTool(pane)));
    for (const button of toolButtons) button.ariaPressed = button === selectedButton;
    toolbar.hidden = !selectedButton;
    toggleButton.ariaPressed = Boolean(selectedButton);
    toolbar.querySelector("#undo").disabled = !undoStack.length;
    toolbar.querySelector("#redo").disabled = !redoStack.length;
    const activeTool = getTool(viewer.getActivePane());
    hintElement.textContent = activeTool?.hint ?? "This tool cannot edit the active photograph.";
    hintElement.classList.toggle("warned", !activeTool);
  }

  function writeField(value) {
    input.value = value;
    input.dispatchEvent(new Event("input", { bubbles: true }));
    refreshDisplay();
  }

  function commitEdits(pane, edits) {
    if (!edits) return refreshDisplay();
    const allEdits = readEdits().filter((other) => !isEditOf(pane)(other));
    if (new MaskDraft(pane, edits).editedLabels.size) allEdits.push(edits);
    const value = allEdits.length ? JSON.stringify(allEdits) : "";
    if (encodeURIComponent(value).length > MAX_ENCODED_LENGTH) {
      refreshDisplay();
      hintElement.textContent = "No more edits fit. Save the case, and open it again to continue.";
      return hintElement.classList.add("warned");
    }
    undoStack.push(input.value);
    redoStack.length = 0;
    writeField(value);
  }

  function stepHistory(sourceStack, targetStack) {
    if (!sourceStack.length) return;
    targetStack.push(input.value);
    writeField(sourceStack.pop());
  }

  /** Selects the tool of `button` and displays its layers. With null, it closes the editor. */
  function selectTool(button) {
    selectedButton = button;
    const pane = viewer.getActivePane();
    if (button) {
      root.querySelector("#hide").checked = false;
      for (const layerInput of layerInputs) layerInput.checked ||= toolByButton.get(button).labels?.includes(layerInput.value);
      toolbar.dispatchEvent(new Event("input"));
    }
    refreshDisplay();
    getTool(pane)?.select?.(draftByPane.get(pane));
  }

  /** Selects the next tool of the key, or advances the selected one if the key has no other. */
  function handleToolKey(buttons) {
    const nextButton = buttons[(buttons.indexOf(selectedButton) + 1) % buttons.length];
    const pane = viewer.getActivePane();
    if (nextButton !== selectedButton) selectTool(nextButton);
    else getTool(pane)?.advance?.(draftByPane.get(pane));
  }

  /** Returns the pane's handlers for one press of the pointer, or nothing if the press should only pan. */
  function beginGesture(pane, start, event) {
    const tool = getTool(pane);
    if (!tool || event.button || event.shiftKey) return;
    const draft = draftByPane.get(pane);
    const buildEdits = tool.beginDrag?.(draft, start);
    const [path, pressPosition] = [[start], [event.clientX, event.clientY]];
    let isDrag = false;
    showsCrosshair = false;
    return {
      /** Returns false if the pane should pan. */
      move(point, { clientX, clientY }) {
        isDrag ||= measureDistance(pressPosition, [clientX, clientY]) >= MIN_DRAG_CSS_PIXELS;
        path.push(point);
        if (isDrag && buildEdits) displayDraft(pane, buildEdits(path) ?? draft.edits);
        return Boolean(buildEdits);
      },
      finish: () => commitEdits(pane, isDrag ? buildEdits?.(path) : tool.apply?.(draft, start)),
      cancel: refreshDisplay,
    };
  }

  function drawEditorOverlay(pane, context, pixelSize) {
    const [draft, tool, visibleLabels] = [draftByPane.get(pane), getTool(pane), getVisibleLesionLabels()];
    for (const { label, outline } of draft.rejectedLesions) {
      if (visibleLabels.includes(label)) drawRejectedLesion(context, outline, pixelSize);
    }
    tool?.draw?.(draft, context, pixelSize);
    const isAimed = showsCrosshair && tool?.apply && pane === viewer.getActivePane();
    if (isAimed) drawCrosshair(context, [pane.centreX, pane.centreY], pixelSize);
  }

  /** Returns true if the key was consumed. */
  function handleKey(key, event) {
    if (!panes.length || event.altKey) return false;
    if (event.ctrlKey || event.metaKey) {
      if (key === "z" && !event.shiftKey) stepHistory(undoStack, redoStack);
      else if (key === "z" || key === "y") stepHistory(redoStack, undoStack);
      return key === "z" || key === "y";
    }
    const buttons = toolButtons.filter(({ dataset }) => dataset.shortcut === key);
    if (!buttons.length && !selectedButton) return false;
    const pane = viewer.getActivePane();
    const [draft, tool, direction] = [draftByPane.get(pane), getTool(pane), DIRECTION_BY_KEY[key]];
    const nudgedEdits = direction && tool?.nudge?.(draft, direction);
    showsCrosshair ||= buttons.length > 0 || Boolean(direction);
    if (buttons.length) handleToolKey(buttons);
    else if (key === "escape") selectTool(null);
    else if (nudgedEdits) commitEdits(pane, nudgedEdits);
    else if (direction && event.shiftKey) pane?.panBy(...direction.map((sign) => sign * FINE_PAN_CSS_PIXELS));
    else if (key === " " && tool?.apply && !document.activeElement.matches("button, input")) {
      if (showsCrosshair && !event.repeat) commitEdits(pane, tool.apply(draft, [pane.centreX, pane.centreY]));
      showsCrosshair = true;
    } else return false;
    pane?.requestRender();
    return true;
  }

  const currentEdits = readEdits().filter((edits) =>
    viewer.currentStudyPanes.some((pane) => isEditOf(pane)(edits) && edits.mask_version === pane.photograph.maskVersion),
  );
  if (currentEdits.length < readEdits().length) {
    writeField(currentEdits.length ? JSON.stringify(currentEdits) : "");
    root.querySelector("#verdict .fault").textContent = STALE_DRAFT_MESSAGE;
  }
  for (const pane of panes) {
    pane.editor = {
      isActive: () => Boolean(getTool(pane)),
      beginGesture: (point, event) => beginGesture(pane, point, event),
      draw: (context, pixelSize) => drawEditorOverlay(pane, context, pixelSize),
    };
  }
  for (const button of toolButtons) button.onclick = () => selectTool(button);
  toggleButton.onclick = () => selectTool(selectedButton ? null : toolButtons[0]);
  toggleButton.disabled = !panes.length;
  toolbar.querySelector("#undo").onclick = () => stepHistory(undoStack, redoStack);
  toolbar.querySelector("#redo").onclick = () => stepHistory(redoStack, undoStack);
  root.addEventListener("activepanechange", () => selectedButton && refreshDisplay());
  root.querySelector("#hide").addEventListener("input", () => selectedButton && selectTool(null));
  if (input.value) refreshDisplay();
  return { handleKey };
}
