// Polygon geometry for the mask editor. A polygon is an array of [x, y] vertices, in source pixels.

const RAY_COUNT = 64;
/** The standard deviation, in radians, of the arc that follows a dragged point of an outline. */
const DRAG_FALLOFF = 0.42;
const MIN_RADIUS = 2;

export const measureDistance = ([x1, y1], [x2, y2]) => Math.hypot(x2 - x1, y2 - y1);
const listEdges = (polygon) => polygon.map((vertex, index) => [polygon.at(index - 1), vertex]);
const offsetPoint = ([x, y], angle, radius) => [x + radius * Math.cos(angle), y + radius * Math.sin(angle)];
const listAngles = (count) => Array.from({ length: count }, (_, index) => (2 * Math.PI * index) / count);

/** Converts [x, y, x, y, ...] to vertices. */
export function groupVertices(coordinates) {
  return Array.from({ length: coordinates.length / 2 }, (_, index) => coordinates.slice(2 * index, 2 * index + 2));
}

export function computeBounds(polygon) {
  const [xs, ys] = [0, 1].map((axis) => polygon.map((vertex) => vertex[axis]));
  const [left, right, top, bottom] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
  return { centre: [(left + right) / 2, (top + bottom) / 2], width: right - left + 1, height: bottom - top + 1 };
}

export function createCircle(centre, radius, vertexCount) {
  return listAngles(vertexCount).map((angle) => offsetPoint(centre, angle, radius));
}

/** Returns the distance from `point` to the nearest edge. */
export function measureEdgeDistance(polygon, point) {
  const distances = listEdges(polygon).map(([[x1, y1], [x2, y2]]) => {
    const projection = ((point[0] - x1) * (x2 - x1) + (point[1] - y1) * (y2 - y1)) / ((x2 - x1) ** 2 + (y2 - y1) ** 2);
    const fraction = Math.min(Math.max(projection || 0, 0), 1);
    return measureDistance(point, [x1 + fraction * (x2 - x1), y1 + fraction * (y2 - y1)]);
  });
  return Math.min(...distances);
}

/** Returns the distances from `origin` at which a ray crosses the polygon. */
function listCrossings(polygon, origin, angle) {
  const [cosine, sine] = [Math.cos(angle), Math.sin(angle)];
  const rotated = polygon
    .map(([x, y]) => [x - origin[0], y - origin[1]])
    .map(([x, y]) => [x * cosine + y * sine, y * cosine - x * sine]);
  return listEdges(rotated)
    .filter(([[, y1], [, y2]]) => y1 > 0 !== y2 > 0)
    .map(([[x1, y1], [x2, y2]]) => x1 + ((x2 - x1) * y1) / (y1 - y2))
    .filter((distance) => distance >= 0);
}

export const containsPoint = (polygon, point) => listCrossings(polygon, point, 0).length % 2 === 1;
const measureRadius = (polygon, origin, angle) => Math.max(MIN_RADIUS, ...listCrossings(polygon, origin, angle));

/** Returns `count` points of the outline at equal angles, clockwise from the top. */
export function listHandles(polygon, count) {
  const { centre } = computeBounds(polygon);
  return listAngles(count)
    .map((angle) => angle - Math.PI / 2)
    .map((angle) => offsetPoint(centre, angle, measureRadius(polygon, centre, angle)));
}

/**
 * Returns `polygon` after a drag from `start` to `end`, kept inside `boundary`.
 * Vertices move only along rays from the centre, so the outline cannot intersect itself.
 */
export function dragOutline(polygon, start, end, boundary) {
  const { centre } = computeBounds(polygon);
  const dragAngle = Math.atan2(start[1] - centre[1], start[0] - centre[0]);
  const displacement = (end[0] - start[0]) * Math.cos(dragAngle) + (end[1] - start[1]) * Math.sin(dragAngle);
  return listAngles(RAY_COUNT).map((angle) => {
    const angularDistance = Math.acos(Math.cos(angle - dragAngle));
    const weight = Math.exp(-((angularDistance / DRAG_FALLOFF) ** 2) / 2);
    const radius = Math.max(measureRadius(polygon, centre, angle) + weight * displacement, MIN_RADIUS);
    return offsetPoint(centre, angle, Math.min(radius, measureRadius(boundary, centre, angle)));
  });
}
