// Renders one photograph on two canvases: the image, to which CSS filters apply, and the overlay above it.
// Both use the same transform. Coordinates are in source pixels, with (0, 0) at the centre of the top left pixel.

import { fetchBitmap, fetchUncertainRegions, getContours, getPreview } from "./images.js";
import { buildShape, drawFoveaRings, drawLayer, drawRegionBrackets } from "./overlay.js";

const MAX_SCALE = 8;
const MIN_ZOOM = 0.6;

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

function appendElement(tagName, parent, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tagName), { className }));
}

export class Pane {
  polygons = {};
  regions = [];
  /** 1 fits the photograph to the pane. */
  zoom = 1;
  /** Slider values: { brightness, contrast }. */
  adjustments = {};
  /** { isActive, beginGesture, draw } if the masks can be edited. */
  editor = null;

  #editedPolygons = {};
  #shapeByLabel = {};
  /** A value is null while its request is pending, and after it has failed. */
  #bitmapByResourceName = new Map();
  #pendingRequestCount = 0;
  #highlightedRegion = null;
  #animationFrameId = 0;
  #renderedSizeKey;
  #renderedViewKey;

  /** `getOverlayOptions()` returns { layers, showHeatmap, showRings }, or null if the overlay is hidden. */
  constructor(photograph, title, getOverlayOptions) {
    this.photograph = photograph;
    this.title = title;
    /** The eye in whose column the pane is displayed. It differs from `photograph.eye` after a side correction. */
    this.eye = photograph.eye;
    this.getOverlayOptions = getOverlayOptions;
    this.element = Object.assign(document.createElement("figure"), { className: "pane" });
    this.imageCanvas = appendElement("canvas", this.element);
    this.overlayCanvas = appendElement("canvas", this.element);
    const caption = appendElement("figcaption", this.element);
    this.titleElement = appendElement("span", caption, "title");
    this.titleElement.textContent = title;
    appendElement("span", this.element, "model").textContent = photograph.modelGrade ? `Model: ${photograph.modelGrade}` : "";
    this.editsElement = appendElement("span", caption, "edits");
    this.#describeEdits("");
    this.warningElement = appendElement("span", caption, "warning");
    this.warningElement.textContent = photograph.warning ?? "";
    this.zoomOutput = appendElement("output", caption);
    new ResizeObserver(() => this.#getSizeKey() === this.#renderedSizeKey || this.requestRender()).observe(this.element);
    this.#addPointerListeners();
    this.imageCanvas.oncontextrestored = () => {
      this.#renderedViewKey = null;
      this.requestRender();
    };
    this.loaded = photograph.url ? this.#loadResources() : Promise.resolve();
  }

  /** Assigns the pane to `eye`. Its title keeps the original side, under which the sidebar lists it. */
  moveToEye(eye) {
    const originalTitle = this.title || ({ R: "Right", L: "Left" }[this.photograph.eye] ?? "Unknown");
    this.eye = eye;
    this.element.classList.toggle("moved", eye !== this.photograph.eye);
    this.titleElement.textContent = eye === this.photograph.eye ? this.title : `Moved from ${originalTitle}`;
  }

  /** Displays `editedPolygons` in place of the saved polygons of the same labels. */
  showEdits(editedPolygons, description) {
    for (const label of Object.keys({ ...this.#editedPolygons, ...editedPolygons })) delete this.#shapeByLabel[label];
    this.#editedPolygons = editedPolygons;
    this.#describeEdits(description);
    this.requestRender();
  }

  #describeEdits(description) {
    const { correctedBy } = this.photograph;
    this.editsElement.textContent = description ? `Unsaved: ${description}` : correctedBy ? `Corrected by ${correctedBy}` : "";
    this.editsElement.classList.toggle("warned", Boolean(description));
  }

  /** Loads the preview and the contours. The photograph is rendered even if the contours fail to load. */
  async #loadResources() {
    const requests = [getPreview(this.photograph), getContours(this.photograph)];
    const resources = await Promise.all(requests.map((request) => request.catch((error) => this.#showError(error))));
    Object.assign(this, ...resources);
    this.resetView();
    this.#renderFrame();
    this.element.dataset.ready = "";
  }

  /** Releases the bitmaps. A full-resolution one uses 50 MB, which garbage collection is slow to reclaim. */
  close() {
    for (const bitmap of this.#bitmapByResourceName.values()) bitmap?.close();
  }

  /** Returns the bitmap, or null until it has loaded. The first call starts the request. */
  #getLazyBitmap(resourceName) {
    if (!this.#bitmapByResourceName.has(resourceName)) {
      this.#bitmapByResourceName.set(resourceName, null);
      this.#pendingRequestCount += 1;
      fetchBitmap(this.photograph, resourceName)
        .then((bitmap) => this.#bitmapByResourceName.set(resourceName, bitmap), (error) => this.#showError(error))
        .finally(() => {
          this.#pendingRequestCount -= 1;
          this.requestRender();
        });
    }
    return this.#bitmapByResourceName.get(resourceName);
  }

  #showError(error) {
    this.warningElement.textContent = `Not shown in full. ${error.message}`;
  }

  async loadUncertainRegions() {
    if (!this.photograph.analysed) return [];
    try {
      return await fetchUncertainRegions(this.photograph);
    } catch (error) {
      this.#showError(error);
      return [];
    }
  }

  /** CSS pixels per source pixel. */
  get scale() {
    const [[left, right], [top, bottom]] = this.foregroundBounds;
    const { clientWidth, clientHeight } = this.element;
    return this.zoom * Math.min(clientWidth / (right - left) / this.width, clientHeight / (bottom - top) / this.height);
  }

  resetView() {
    if (!this.preview) return;
    const [[left, right], [top, bottom]] = this.foregroundBounds;
    this.zoom = 1;
    this.#highlightedRegion = null;
    this.#setCentre(((left + right) * this.width - 1) / 2, ((top + bottom) * this.height - 1) / 2);
  }

  zoomToRegion(region) {
    this.zoom = clamp((0.4 * this.height) / region.size, 1.5, 4);
    this.#highlightedRegion = region;
    this.#setCentre(region.x, region.y);
  }

  /** Zooms until the region fills the pane's shorter side, up to MAX_SCALE. */
  fitRegion({ x, y, size }) {
    this.#highlightedRegion = null;
    this.zoomBy(Math.min(this.element.clientWidth, this.element.clientHeight) / size / this.scale);
    this.#setCentre(x, y);
  }

  /** Zooms about the point that is (`offsetX`, `offsetY`) CSS pixels from the pane's centre. */
  zoomBy(factor, offsetX = 0, offsetY = 0) {
    if (!this.preview) return;
    const previousScale = this.scale;
    this.zoom = Math.max(this.zoom * Math.min(factor, MAX_SCALE / previousScale), MIN_ZOOM);
    const shift = 1 / previousScale - 1 / this.scale;
    this.#setCentre(this.centreX + offsetX * shift, this.centreY + offsetY * shift);
  }

  panBy(deltaX, deltaY) {
    if (this.preview) this.#setCentre(this.centreX + deltaX / this.scale, this.centreY + deltaY / this.scale);
  }

  #setCentre(x, y) {
    this.centreX = clamp(x, 0, this.width);
    this.centreY = clamp(y, 0, this.height);
    this.requestRender();
  }

  /** Returns the [x, y] source pixels under the pointer. */
  #getSourcePoint({ clientX, clientY }) {
    const { left, top, width, height } = this.element.getBoundingClientRect();
    return [this.centreX + (clientX - left - width / 2) / this.scale, this.centreY + (clientY - top - height / 2) / this.scale];
  }

  #addPointerListeners() {
    const zoomAtPointer = (event, factor) => {
      const { left, top, width, height } = this.element.getBoundingClientRect();
      event.preventDefault();
      this.zoomBy(factor, event.clientX - left - width / 2, event.clientY - top - height / 2);
    };
    const handleWheel = (event) => zoomAtPointer(event, Math.exp(-event.deltaY / 400));
    let lastDragEvent = null;
    let gesture;
    this.element.addEventListener("wheel", handleWheel, { passive: false });
    this.element.ondblclick = (event) => this.editor?.isActive() || (this.zoom > 1 ? this.resetView() : zoomAtPointer(event, 4));
    this.element.onpointerdown = (event) => {
      gesture?.cancel();
      gesture = this.editor?.beginGesture(this.#getSourcePoint(event), event);
      lastDragEvent = event;
      this.element.setPointerCapture(event.pointerId);
    };
    this.element.onpointerup = this.element.onlostpointercapture = ({ type, pointerId }) => {
      if (lastDragEvent?.pointerId !== pointerId) return;
      if (type === "pointerup") gesture?.finish();
      else gesture?.cancel();
      lastDragEvent = gesture = null;
    };
    this.element.onpointermove = (event) => {
      if (lastDragEvent?.pointerId !== event.pointerId) return;
      const isEditing = gesture?.move(this.#getSourcePoint(event), event);
      if (!isEditing) this.panBy(lastDragEvent.clientX - event.clientX, lastDragEvent.clientY - event.clientY);
      lastDragEvent = event;
    };
  }

  /** Applies the CSS filter `colourFilter`, followed by this pane's brightness and contrast. */
  applyFilters(colourFilter) {
    const { brightness, contrast } = this.adjustments;
    // CSS contrast() pivots on mid-grey and a fundus is mostly darker, so brightness is raised along with contrast.
    const adjustmentFilter =
      brightness || contrast ? `brightness(${2 ** brightness * (1 + 0.35 * contrast)}) contrast(${2 ** contrast})` : "";
    this.imageCanvas.style.filter = `${colourFilter} ${adjustmentFilter}`.trim();
    this.requestRender();
  }

  requestRender() {
    this.element.ariaBusy = true;
    this.#animationFrameId ||= requestAnimationFrame(() => this.#renderFrame());
  }

  #getSizeKey() {
    return [this.element.clientWidth, this.element.clientHeight, devicePixelRatio].join();
  }

  #renderFrame() {
    cancelAnimationFrame(this.#animationFrameId);
    this.#animationFrameId = 0;
    this.#renderedSizeKey = this.#getSizeKey();
    if (!this.preview || !this.element.clientWidth || !this.element.clientHeight) return;
    const displayedWidth = this.scale * devicePixelRatio * this.width;
    const needsFullResolution = this.preview.width < this.width && displayedWidth > 1.1 * this.preview.width;
    const bitmap = (needsFullResolution && this.#getLazyBitmap("full.jpg")) || this.preview;
    const viewKey = [bitmap.width, this.centreX, this.centreY, this.scale, this.#renderedSizeKey].join();
    if (viewKey !== this.#renderedViewKey) {
      const imageContext = this.#resetCanvas(this.imageCanvas);
      // Down to half size, bilinear interpolation samples every pixel, and is several times faster without a GPU.
      if (displayedWidth > bitmap.width / 2) imageContext.imageSmoothingQuality = "low";
      imageContext.drawImage(bitmap, -0.5, -0.5, this.width, this.height);
      this.#renderedViewKey = viewKey;
    }
    const overlayContext = this.#resetCanvas(this.overlayCanvas);
    this.zoomOutput.value = `${Math.round(100 * this.scale * devicePixelRatio)}%`;
    this.element.dataset.drawn = bitmap.width;
    const overlayOptions = this.getOverlayOptions();
    if (overlayOptions) this.#drawOverlay(overlayContext, overlayOptions, 1 / this.scale);
    this.element.ariaBusy = this.#pendingRequestCount > 0;
  }

  /** Resizes and clears `canvas`. Returns its context, transformed to source pixels. */
  #resetCanvas(canvas) {
    canvas.width = Math.round(this.element.clientWidth * devicePixelRatio);
    canvas.height = Math.round(this.element.clientHeight * devicePixelRatio);
    const context = canvas.getContext("2d");
    const scale = this.scale * devicePixelRatio;
    const translateX = canvas.width / 2 - scale * this.centreX;
    const translateY = canvas.height / 2 - scale * this.centreY;
    context.setTransform(scale, 0, 0, scale, translateX, translateY);
    return Object.assign(context, { imageSmoothingQuality: "medium", lineJoin: "round", lineCap: "round" });
  }

  #drawOverlay(context, { layers, showHeatmap, showRings }, pixelSize) {
    const heatmap = showHeatmap && this.photograph.analysed && this.#getLazyBitmap("heat.png");
    // Uncertainty is highest along the contours, whose colours would hide the heatmap or be mistaken for it.
    context.globalAlpha = heatmap ? 0.25 : 1;
    for (const layer of layers) {
      const polygons = this.#editedPolygons[layer.label] ?? this.polygons[layer.label];
      if (polygons) drawLayer(context, layer, (this.#shapeByLabel[layer.label] ??= buildShape(polygons)), pixelSize);
    }
    context.globalAlpha = 1;
    if (heatmap) context.drawImage(heatmap, -0.5, -0.5, this.width, this.height);
    const { fovea, discDiameter } = this.photograph;
    if (showRings && fovea && discDiameter) drawFoveaRings(context, fovea, discDiameter, pixelSize);
    if (this.#highlightedRegion) drawRegionBrackets(context, this.#highlightedRegion, pixelSize);
    this.editor?.draw(context, pixelSize);
  }
}
