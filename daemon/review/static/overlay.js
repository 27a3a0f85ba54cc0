// Draws the overlay. `context` is transformed to source pixels; `pixelSize` is one CSS pixel in source pixels.

import { computeBounds } from "./polygons.js";

const HANDLE_RADIUS = 4;
const SELECTION_COLOUR = "#6cb6ff";

/** Returns one Path2D for all `polygons` (each [x, y, x, y, ...]), and each polygon's centre and size. */
export function buildShape(polygons) {
  const path = new Path2D();
  const boundingBoxes = polygons.map((coordinates) => {
    let [left, top] = coordinates;
    let [right, bottom] = coordinates;
    path.moveTo(left, top);
    for (let index = 2; index < coordinates.length; index += 2) {
      const x = coordinates[index];
      const y = coordinates[index + 1];
      path.lineTo(x, y);
      left = Math.min(left, x);
      top = Math.min(top, y);
      right = Math.max(right, x);
      bottom = Math.max(bottom, y);
    }
    // closePath() is avoided because its cost is linear in the length of the whole path.
    path.lineTo(coordinates[0] + 0.01, coordinates[1]);
    return { x: (left + right) / 2, y: (top + bottom) / 2, size: Math.max(right - left, bottom - top) };
  });
  return { path, boundingBoxes };
}

/** Returns a diamond around each box. A contour would hide an object as small as a microaneurysm. */
function buildDiamondMarkers(boundingBoxes, pixelSize) {
  const path = new Path2D();
  for (const { x, y, size } of boundingBoxes) {
    const radius = size + 4 * pixelSize;
    path.moveTo(x - radius, y);
    for (const [signX, signY] of [[0, -1], [1, 0], [0, 1], [-1, 0]]) path.lineTo(x + signX * radius, y + signY * radius);
  }
  return path;
}

function strokePath(context, path, strokeStyle, lineWidth) {
  Object.assign(context, { strokeStyle, lineWidth }).stroke(path);
}

export function drawLayer(context, layer, { path, boundingBoxes }, pixelSize) {
  context.setLineDash(layer.dashes.map((length) => length * pixelSize));
  if (layer.group === "vessels") {
    context.fillStyle = layer.colour;
    context.fill(path, "evenodd");
    // The polygons pass through the centres of boundary pixels. The stroke adds the outer half of those pixels.
    return strokePath(context, path, layer.colour, 1);
  }
  const outline = layer.label === "microaneurysm" ? buildDiamondMarkers(boundingBoxes, pixelSize) : path;
  if (layer.edged) strokePath(context, outline, "#fff9", 3 * pixelSize);
  // Hard exudates cluster, so at low zoom the normal line width would merge their contours.
  const lineWidth = layer.label === "hard exudate" && pixelSize > 2 ? 1 : 1.6;
  strokePath(context, outline, layer.colour, lineWidth * pixelSize);
}

function beginWhitePath(context, lineWidth) {
  Object.assign(context, { strokeStyle: "#fff", fillStyle: "#fff", lineWidth });
  context.setLineDash([]);
  context.beginPath();
}

/** Draws circles at 1 and 2 disc diameters from the fovea. */
export function drawFoveaRings(context, { x, y }, discDiameter, pixelSize) {
  for (const multiple of [1, 2]) {
    const radius = multiple * discDiameter;
    beginWhitePath(context, pixelSize);
    context.arc(x, y, radius, 0, 2 * Math.PI);
    context.stroke();
    Object.assign(context, { font: `${11 * pixelSize}px sans-serif`, textAlign: "center" });
    context.fillText(`${multiple} DD`, x, y - radius - 4 * pixelSize);
  }
}

/** Draws four corner brackets around a region of interest. */
export function drawRegionBrackets(context, { x, y, size }, pixelSize) {
  const halfSide = 0.6 * size + 24 * pixelSize;
  const bracketLength = 14 * pixelSize;
  beginWhitePath(context, 2.5 * pixelSize);
  for (const [signX, signY] of [[-1, -1], [1, -1], [1, 1], [-1, 1]]) {
    context.moveTo(x + signX * (halfSide - bracketLength), y + signY * halfSide);
    context.lineTo(x + signX * halfSide, y + signY * halfSide);
    context.lineTo(x + signX * halfSide, y + signY * (halfSide - bracketLength));
  }
  context.stroke();
}

/** Strokes `path` in white on a dark border, which is visible on any part of a fundus. */
function strokeWithBorder(context, path, pixelSize) {
  context.setLineDash([]);
  strokePath(context, path, "#000a", 3.5 * pixelSize);
  strokePath(context, path, "#fff", 1.5 * pixelSize);
}

/** Draws a cross on a lesion whose rejection is not yet saved. */
export function drawRejectedLesion(context, outline, pixelSize) {
  const [x, y] = computeBounds(outline).centre;
  const arm = 4 * pixelSize;
  context.setLineDash([2 * pixelSize, 3 * pixelSize]);
  strokePath(context, buildShape([outline.flat()]).path, "#fff8", pixelSize);
  strokeWithBorder(context, new Path2D(`M${x - arm} ${y - arm}l${2 * arm} ${2 * arm}m0 ${-2 * arm}l${-2 * arm} ${2 * arm}`), pixelSize);
}

export function drawCrosshair(context, [x, y], pixelSize) {
  const path = new Path2D();
  for (const [signX, signY] of [[0, -1], [1, 0], [0, 1], [-1, 0]]) {
    path.moveTo(x + signX * 7 * pixelSize, y + signY * 7 * pixelSize);
    path.lineTo(x + signX * 18 * pixelSize, y + signY * 18 * pixelSize);
  }
  strokeWithBorder(context, path, pixelSize);
}

/** Draws an editable outline with its handles. `selectedIndex` may be null. */
export function drawHandles(context, outline, handles, selectedIndex, pixelSize) {
  strokeWithBorder(context, buildShape([outline.flat()]).path, pixelSize);
  for (const [index, [x, y]] of handles.entries()) {
    const path = new Path2D();
    path.arc(x, y, (index === selectedIndex ? 1.6 : 1) * HANDLE_RADIUS * pixelSize, 0, 2 * Math.PI);
    Object.assign(context, { fillStyle: index === selectedIndex ? SELECTION_COLOUR : "#fff" }).fill(path);
    strokePath(context, path, "#000c", pixelSize);
  }
}
