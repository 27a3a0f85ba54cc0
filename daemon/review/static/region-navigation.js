// Cycles through the regions of interest: each photograph's findings and fovea, then the most uncertain regions.

function listPaneRegions({ regions, photograph: { fovea, discDiameter } }) {
  return fovea && discDiameter ? [...regions, { label: "fovea", ...fovea, size: 2 * discDiameter }] : regions;
}

/** Returns { pane, region } for every region of the case, in navigation order. */
async function loadTargets(panes) {
  await Promise.all(panes.map((pane) => pane.loaded));
  const renderedPanes = panes.filter((pane) => pane.preview);
  const uncertainRegions = await Promise.all(renderedPanes.map((pane) => pane.loadUncertainRegions()));
  return [
    ...renderedPanes.flatMap((pane) => listPaneRegions(pane).map((region) => ({ pane, region }))),
    ...renderedPanes.flatMap((pane, index) => uncertainRegions[index].map((region) => ({ pane, region }))),
  ];
}

/**
 * Returns a function that moves by `offset` regions and calls `onNavigate(target, caption)`.
 * Position 0, between the last region and the first, is the whole image. There, `target` is undefined.
 */
export function createRegionNavigator(panes, onNavigate) {
  let targetsPromise = null;
  let position = 0;

  return async (offset) => {
    const targets = await (targetsPromise ??= loadTargets(panes));
    position = (position + offset + targets.length + 1) % (targets.length + 1);
    const target = targets[position - 1];
    if (!target) return onNavigate(undefined, targets.length ? "" : "The model marked nothing");
    const { label } = target.region;
    onNavigate(target, `${label[0].toUpperCase()}${label.slice(1)} · ${position} of ${targets.length}`);
  };
}
