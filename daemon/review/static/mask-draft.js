// One photograph's masks with the reviewer's unsaved edits. `edits` has the format of storage/domain/mask_edits.py.
// A draft is immutable: each edit returns new `edits`.

import { computeBounds, containsPoint, createCircle, groupVertices, measureEdgeDistance } from "./polygons.js";

export const CUP = "optic cup";
export const DISC = "optic disc";
const DEFAULT_CUP_TO_DISC_RATIO = 0.3;
const MAX_OUTLINE_VERTICES = 64;

const isSamePixel = (first, second) => first[0] === second[0] && first[1] === second[1];

export class MaskDraft {
  constructor(pane, edits) {
    const { id, maskVersion } = pane.photograph;
    this.pane = pane;
    this.edits = edits ?? { photograph_id: id, mask_version: maskVersion, rejected_lesions: [], added_lesions: [] };
    this.rejectedLesions = this.listLesions([...this.editedLabels]).filter(({ rejection }) => rejection);
  }

  get editedLabels() {
    const { rejected_lesions, added_lesions, cup_outline } = this.edits;
    return new Set([...[...rejected_lesions, ...added_lesions].map(({ label }) => label), ...(cup_outline ? [CUP] : [])]);
  }

  /** Returns { label, outline, index, rejection } for each saved lesion, and { label, outline, addition } for each new one. */
  listLesions(labels) {
    const savedLesions = labels.flatMap((label) =>
      [...new Set(this.pane.outerIndices[label])].map((index) => {
        const outline = groupVertices(this.pane.polygons[label][index]);
        const rejection = this.edits.rejected_lesions.find((item) => item.label === label && isSamePixel(item.pixel, outline[0]));
        return { label, outline, index, rejection };
      }),
    );
    const additions = this.edits.added_lesions.filter(({ label }) => labels.includes(label));
    return [...savedLesions, ...additions.map((addition) => ({ ...addition, addition }))];
  }

  /** Returns the nearest lesion within `tolerance` of `point`. Of several that contain it, the smallest. */
  findLesion(labels, point, tolerance) {
    return this.listLesions(labels)
      .map((lesion) => {
        const distance = containsPoint(lesion.outline, point) ? 0 : measureEdgeDistance(lesion.outline, point);
        return { lesion, distance, width: computeBounds(lesion.outline).width };
      })
      .filter(({ distance }) => distance <= tolerance)
      .sort((first, second) => first.distance - second.distance || first.width - second.width)[0]?.lesion;
  }

  /** Rejects a saved lesion, restores a rejected one, or deletes a new one. */
  toggleLesion({ label, outline, rejection, addition }) {
    const { rejected_lesions, added_lesions } = this.edits;
    if (addition) return { ...this.edits, added_lesions: added_lesions.filter((item) => item !== addition) };
    if (rejection) return { ...this.edits, rejected_lesions: rejected_lesions.filter((item) => item !== rejection) };
    // Each vertex of a contour is a pixel of its mask.
    return { ...this.edits, rejected_lesions: [...rejected_lesions, { label, pixel: outline[0] }] };
  }

  addLesion(label, outline) {
    return { ...this.edits, added_lesions: [...this.edits.added_lesions, { label, outline: this.#snapToPixels(outline) }] };
  }

  replaceCup(outline) {
    return { ...this.edits, cup_outline: this.#snapToPixels(outline) };
  }

  /** Undefined if the model found no disc. */
  get discOutline() {
    return this.#findLargestOutline(DISC);
  }

  /** If the model found no cup, a circle in the centre of the disc. */
  get cupOutline() {
    const { centre, height } = computeBounds(this.discOutline);
    const defaultOutline = createCircle(centre, (DEFAULT_CUP_TO_DISC_RATIO * height) / 2, MAX_OUTLINE_VERTICES);
    return this.edits.cup_outline ?? this.#findLargestOutline(CUP) ?? defaultOutline;
  }

  /** Returns the polygons of each edited label, in the format of `pane.polygons`. */
  buildEditedPolygons() {
    const entries = [...this.editedLabels].map((label) => {
      if (label === CUP) return [label, [this.edits.cup_outline.flat()]];
      const lesions = this.listLesions([label]);
      const rejectedIndices = new Set(lesions.filter(({ rejection }) => rejection).map(({ index }) => index));
      const kept = this.pane.polygons[label].filter((_, index) => !rejectedIndices.has(this.pane.outerIndices[label][index]));
      return [label, [...kept, ...lesions.filter(({ addition }) => addition).map(({ outline }) => outline.flat())]];
    });
    return Object.fromEntries(entries);
  }

  /** Returns a phrase such as "2 rejected, cup / disc 0.55", or "" without edits. */
  describeEdits() {
    const { rejected_lesions, added_lesions, cup_outline } = this.edits;
    const ratio = cup_outline && computeBounds(cup_outline).height / computeBounds(this.discOutline).height;
    return [
      rejected_lesions.length && `${rejected_lesions.length} rejected`,
      added_lesions.length && `${added_lesions.length} added`,
      ratio && `cup / disc ${Math.min(ratio, 1).toFixed(2)}`,
    ].filter(Boolean).join(", ");
  }

  #findLargestOutline(label) {
    const outlines = (this.pane.polygons[label] ?? []).map(groupVertices);
    return outlines.sort((first, second) => computeBounds(second).height - computeBounds(first).height)[0];
  }

  /** Subsamples to at most MAX_OUTLINE_VERTICES, and moves each vertex to the nearest pixel of the photograph. */
  #snapToPixels(outline) {
    const step = Math.ceil(outline.length / MAX_OUTLINE_VERTICES);
    const limits = [this.pane.width - 1, this.pane.height - 1];
    return outline
      .filter((_, index) => index % step === 0)
      .map((vertex) => vertex.map((value, axis) => Math.min(Math.max(Math.round(value), 0), limits[axis])));
  }
}
