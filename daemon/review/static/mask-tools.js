// The mask editor's tools. Each has a `hint`, and these optional methods, whose first parameter is a MaskDraft:
//   select      is called when the tool is chosen
//   advance     is called when its key is pressed again
//   apply       returns the edits for a click at a point
//   beginDrag   returns a function from the pointer's path to edits, or nothing to let the drag pan
//   nudge       returns the edits for an arrow key, or nothing to let the key pan
//   draw        draws on the pane's overlay

import { CUP, DISC } from "./mask-draft.js";
import { drawHandles } from "./overlay.js";
import { computeBounds, containsPoint, createCircle, dragOutline, listHandles, measureEdgeDistance } from "./polygons.js";

const HIT_TOLERANCE_CSS_PIXELS = 12;
const HANDLE_COUNT = 8;
const CIRCLE_VERTEX_COUNT = 16;
const MIN_LESION_RADIUS = 1.5;
/** The radius of a lesion that is added with a click, in disc diameters. */
const RADIUS_BY_LABEL = { microaneurysm: 0.025, "hard exudate": 0.035, "soft exudate": 0.12 };
const DEFAULT_RADIUS = 0.06;
const DISC_DIAMETERS_PER_IMAGE_HEIGHT = 7;

/** `getVisibleLabels()` returns the lesion layers that are displayed. */
export function createRejectTool(getVisibleLabels) {
  const indexByPane = new Map();
  return {
    hint: "Click a false lesion, and again to restore it. Keys: 5 next lesion, Space rejects.",
    advance(draft) {
      const lesions = draft.listLesions(getVisibleLabels());
      if (!lesions.length) return;
      const index = ((indexByPane.get(draft.pane) ?? -1) + 1) % lesions.length;
      indexByPane.set(draft.pane, index);
      const { outline } = lesions[index];
      const { centre, width, height } = computeBounds(outline);
      // The centre of a curved lesion may lie outside it, where the crosshair would miss it.
      const [x, y] = containsPoint(outline, centre) ? centre : outline[0];
      draft.pane.zoomToRegion({ x, y, size: Math.max(width, height) });
    },
    apply(draft, point) {
      const lesion = draft.findLesion(getVisibleLabels(), point, HIT_TOLERANCE_CSS_PIXELS / draft.pane.scale);
      return lesion && draft.toggleLesion(lesion);
    },
  };
}

export function createAddTool(label) {
  return {
    labels: [label],
    hint: "Click it, or draw round it; Shift+drag pans. Keys: arrows aim, Space adds.",
    apply(draft, point) {
      const discDiameter = draft.pane.photograph.discDiameter ?? draft.pane.height / DISC_DIAMETERS_PER_IMAGE_HEIGHT;
      const radius = Math.max((RADIUS_BY_LABEL[label] ?? DEFAULT_RADIUS) * discDiameter, MIN_LESION_RADIUS);
      return draft.addLesion(label, createCircle(point, radius, CIRCLE_VERTEX_COUNT));
    },
    beginDrag: (draft) => (path) => (path.length < 3 ? undefined : draft.addLesion(label, path)),
  };
}

export function createCupTool() {
  let handleIndex = null;
  const dragCup = (draft, start, end) => draft.replaceCup(dragOutline(draft.cupOutline, start, end, draft.discOutline));
  return {
    labels: [DISC, CUP],
    needsDisc: true,
    hint: "Drag the cup's outline. Keys: 7 next handle, arrows move it.",
    select(draft) {
      handleIndex = null;
      const { centre, height } = computeBounds(draft.discOutline);
      draft.pane.fitRegion({ x: centre[0], y: centre[1], size: 1.8 * height });
    },
    advance() {
      handleIndex = ((handleIndex ?? -1) + 1) % HANDLE_COUNT;
    },
    beginDrag(draft, start) {
      if (measureEdgeDistance(draft.cupOutline, start) > HIT_TOLERANCE_CSS_PIXELS / draft.pane.scale) return;
      return (path) => dragCup(draft, start, path.at(-1));
    },
    nudge(draft, [directionX, directionY]) {
      if (handleIndex === null) return;
      const [x, y] = listHandles(draft.cupOutline, HANDLE_COUNT)[handleIndex];
      const step = Math.max(computeBounds(draft.discOutline).height / 60, 1);
      return dragCup(draft, [x, y], [x + directionX * step, y + directionY * step]);
    },
    draw(draft, context, pixelSize) {
      drawHandles(context, draft.cupOutline, listHandles(draft.cupOutline, HANDLE_COUNT), handleIndex, pixelSize);
    },
  };
}
