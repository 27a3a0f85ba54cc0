// Lays out a case's panes, and binds the toolbar and the keyboard shortcuts to them.

import { Pane } from "./pane.js";
import { createRegionNavigator } from "./region-navigation.js";

/** In column order. null is unknown laterality. */
const LATERALITIES = ["R", null, "L"];
const LATERALITY_LABELS = { R: "Right", L: "Left" };
const ZOOM_STEP = 1.5;
const PAN_STEP_PIXELS = 80;

export function createViewer(root, caseView) {
  const findElement = (selector) => root.querySelector(selector);
  const findElements = (selector) => [...root.querySelectorAll(selector)];
  const getColumn = (eye) => findElement(`.eye[data-eye="${eye ?? ""}"]`);
  const sliders = findElements(".slider input");
  const panesByPriorStudy = new Map();
  const currentStudyPanes = createPanes(caseView.photographs);
  const sidesInput = findElement("[name=sides]");
  let displayedPriorStudy;
  let visiblePanes = currentStudyPanes;
  let active = { eye: "R", pane: null };
  const getEyePanes = (eye) => visiblePanes.filter((pane) => pane.eye === eye);
  const findMostUrgentPane = (panes) =>
    panes.toSorted((first, second) => (second.photograph.urgency ?? 0) - (first.photograph.urgency ?? 0))[0];
  const isPriorPane = (pane) => !currentStudyPanes.includes(pane);

  function getOverlayOptions() {
    if (findElement("#hide").checked) return null;
    const enabledLabels = findElements(".layer :checked").map((input) => input.value);
    return {
      layers: caseView.layers.filter((layer) => enabledLabels.includes(layer.label)),
      showHeatmap: findElement("#heat").checked,
      showRings: findElement("#rings").checked,
    };
  }

  function createPanes(photographs, priorStudy) {
    return LATERALITIES.flatMap((eye) =>
      photographs
        .filter((photograph) => photograph.eye === eye)
        .map((photograph, index, eyePhotographs) => {
          const fieldLabel = eyePhotographs.length > 1 ? `${LATERALITY_LABELS[eye] ?? "Unknown"} ${index + 1}` : "";
          const title = priorStudy ? `${priorStudy.relation}: ${priorStudy.title} ${fieldLabel}` : fieldLabel;
          const pane = new Pane(photograph, title, getOverlayOptions);
          pane.element.classList.toggle("earlier", Boolean(priorStudy));
          // A grade typed after zooming must apply to the eye that was zoomed.
          for (const eventType of ["pointerdown", "wheel"]) {
            pane.element.addEventListener(eventType, () => activateEye(pane.eye, pane));
          }
          return pane;
        }),
    );
  }

  /** Displays the current study, and `priorStudy` if it is given. */
  function updateLayout(priorStudy) {
    displayedPriorStudy = priorStudy;
    if (priorStudy && !panesByPriorStudy.has(priorStudy)) {
      panesByPriorStudy.set(priorStudy, createPanes(priorStudy.photographs, priorStudy));
    }
    visiblePanes = [...currentStudyPanes, ...(panesByPriorStudy.get(priorStudy) ?? [])];
    for (const eye of LATERALITIES) {
      const grid = getColumn(eye).querySelector(".panes");
      const elements = getEyePanes(eye).map((pane) => pane.element);
      grid.replaceChildren(...elements);
      grid.style.setProperty("--columns", elements.length > 2 ? Math.ceil(Math.sqrt(elements.length)) : 1);
      getColumn(eye).hidden = !eye && !elements.length;
    }
    activateEye(getEyePanes(null).length ? active.eye : (active.eye ?? "R"), active.pane);
    applyDisplaySettings();
  }

  /** Grading keys apply to the active eye. Zoom, brightness and contrast apply to its active pane. */
  function activateEye(eye, preferredPane) {
    const activePane = getEyePanes(eye).includes(preferredPane)
      ? preferredPane
      : (findMostUrgentPane(getEyePanes(eye).filter((pane) => !isPriorPane(pane))) ?? getEyePanes(eye)[0]);
    const isChanged = activePane !== active.pane;
    active = { eye, pane: activePane };
    for (const slider of sliders) slider.value = activePane?.adjustments[slider.id] ?? 0;
    for (const column of findElements(".eye")) column.classList.toggle("active", column === getColumn(eye));
    // When widened, the active pane shares the column with the same field of the other visit.
    const activeVisitPanes = getEyePanes(eye).filter((pane) => isPriorPane(pane) === isPriorPane(activePane));
    const otherVisitPanes = getEyePanes(eye).filter((pane) => !activeVisitPanes.includes(pane));
    const comparedPane = otherVisitPanes[activeVisitPanes.indexOf(activePane)] ?? otherVisitPanes[0];
    for (const pane of visiblePanes) {
      pane.element.classList.toggle("active", pane === activePane);
      pane.element.classList.toggle("compared", pane === comparedPane);
    }
    updateMeasurementColumns();
    if (isChanged) root.dispatchEvent(new Event("activepanechange"));
  }

  /** Shows one column of measurements per eye: the active pane's, or else the most urgent photograph's. */
  function updateMeasurementColumns() {
    for (const eye of LATERALITIES) {
      const analysedPanes = currentStudyPanes.filter(({ photograph }) => photograph.eye === eye && photograph.modelGrade);
      const selectedPane = analysedPanes.includes(active.pane) ? active.pane : findMostUrgentPane(analysedPanes);
      for (const pane of analysedPanes) {
        for (const cell of findElements(`[data-photograph="${pane.photograph.id}"]`)) cell.hidden = pane !== selectedPane;
      }
    }
  }

  function activateNextPane(eye) {
    const panes = getEyePanes(eye);
    activateEye(eye, active.eye === eye ? panes[(panes.indexOf(active.pane) + 1) % panes.length] : null);
  }

  /** Applies the form's `sides` field, which lists the ID and new eye of each moved photograph: "12L 13R". */
  function restoreSides() {
    for (const [, id, eye] of sidesInput.value.matchAll(/(\d+)([RL])/g)) {
      currentStudyPanes.find(({ photograph }) => photograph.id === Number(id))?.moveToEye(eye);
    }
  }

  /** Moves the active photograph to the other eye. One of unknown side goes to the right, the left, and back. */
  function moveActivePane() {
    const { pane } = active;
    if (isPriorPane(pane)) return;
    pane.moveToEye(pane.eye === "R" ? "L" : pane.eye === "L" && !pane.photograph.eye ? null : "R");
    const movedPanes = currentStudyPanes.filter(({ eye, photograph }) => eye !== photograph.eye);
    sidesInput.value = movedPanes.map(({ eye, photograph }) => `${photograph.id}${eye}`).join(" ");
    sidesInput.dispatchEvent(new Event("input", { bubbles: true }));
    active.eye = pane.eye;
    updateLayout(displayedPriorStudy);
  }

  function applyDisplaySettings() {
    for (const slider of sliders) if (active.pane) active.pane.adjustments[slider.id] = slider.valueAsNumber;
    const heatmapFilter = getOverlayOptions()?.showHeatmap ? "grayscale(1)" : "";
    const colourFilter = findElement("#red-free").checked ? "url(#green)" : heatmapFilter;
    for (const pane of visiblePanes) pane.applyFilters(colourFilter);
  }

  function resetViews() {
    for (const pane of visiblePanes) pane.resetView();
    for (const caption of findElements(".stop")) caption.textContent = "";
  }

  const navigateRegions = createRegionNavigator(currentStudyPanes, (target, caption) => {
    resetViews();
    if (target) {
      activateEye(target.pane.eye, target.pane);
      target.pane.zoomToRegion(target.region);
    }
    getColumn(active.eye).querySelector(".stop").textContent = caption;
  });

  function toggleLayerGroup(group) {
    const inputs = findElements(`[data-group=${group}]`);
    const shouldEnable = !inputs.some((input) => input.checked);
    for (const input of inputs) input.checked = shouldEnable;
    applyDisplaySettings();
  }

  function stepSlider(selector, stepCount) {
    findElement(selector).stepUp(stepCount);
    applyDisplaySettings();
  }

  const keyHandlers = {
    r: () => activateNextPane("R"),
    l: () => activateNextPane("L"),
    i: () => getEyePanes(null).length && activateNextPane(null),
    v: () => toggleLayerGroup("vessels"),
    d: () => toggleLayerGroup("landmarks"),
    k: () => toggleLayerGroup("lesions"),
    n: (event) => findElement("#onward").hidden || navigateRegions(event.shiftKey ? -1 : 1),
    "+": () => active.pane?.zoomBy(ZOOM_STEP),
    "=": () => active.pane?.zoomBy(ZOOM_STEP),
    "-": () => active.pane?.zoomBy(1 / ZOOM_STEP),
    arrowleft: () => active.pane?.panBy(-PAN_STEP_PIXELS, 0),
    arrowright: () => active.pane?.panBy(PAN_STEP_PIXELS, 0),
    arrowup: () => active.pane?.panBy(0, -PAN_STEP_PIXELS),
    arrowdown: () => active.pane?.panBy(0, PAN_STEP_PIXELS),
    "[": () => stepSlider("#brightness", -1),
    "]": () => stepSlider("#brightness", 1),
    ",": () => stepSlider("#contrast", -1),
    ".": () => stepSlider("#contrast", 1),
  };

  for (const column of findElements(".eye")) {
    const eye = column.dataset.eye || null;
    for (const eventType of ["pointerdown", "focusin"]) {
      column.addEventListener(eventType, () => activateEye(eye, active.pane));
    }
  }
  for (const toolbar of findElements(".tools")) toolbar.addEventListener("input", applyDisplaySettings);
  findElement("#onward").onclick = () => navigateRegions(1);
  findElement("#move").onclick = moveActivePane;
  findElement("#fit").onclick = () => {
    for (const pane of visiblePanes) pane.adjustments = {};
    for (const slider of sliders) slider.value = 0;
    resetViews();
    applyDisplaySettings();
  };
  restoreSides();
  updateLayout();

  return {
    keyHandlers,
    updateLayout,
    currentStudyPanes,
    getActivePane: () => active.pane,
    close: () => [currentStudyPanes, ...panesByPriorStudy.values()].flat().forEach((pane) => pane.close()),
    loaded: Promise.all(currentStudyPanes.map((pane) => pane.loaded)),
  };
}
