// Fetches and decodes a photograph's resources, and prefetches the previews and contours of the next case.

import { sendGet } from "./session.js";

const THUMBNAIL_SIZE = 64;

let prefetchCache = new Map();

async function fetchResource({ url }, resourceName) {
  const response = await sendGet(`${url}/${resourceName}`);
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

const decodeBitmap = async (response) => createImageBitmap(await response.blob());
export const fetchBitmap = (photograph, resourceName) => fetchResource(photograph, resourceName).then(decodeBitmap);
export const fetchUncertainRegions = async (photograph) => (await fetchResource(photograph, "doubts")).json();

/** Returns the range of thumbnail `coordinates` as fractions of the side, or [0, 1] if it spans half or less. */
function computeExtent(coordinates) {
  const start = Math.max(Math.min(...coordinates) - 1, 0) / THUMBNAIL_SIZE;
  const end = Math.min(Math.max(...coordinates) + 2, THUMBNAIL_SIZE) / THUMBNAIL_SIZE;
  return end - start > 0.5 ? [start, end] : [0, 1];
}

/** Returns [[left, right], [top, bottom]] as fractions of the image size, without the camera's black margins. */
function findForegroundBounds(bitmap) {
  const context = new OffscreenCanvas(THUMBNAIL_SIZE, THUMBNAIL_SIZE).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0, THUMBNAIL_SIZE, THUMBNAIL_SIZE);
  const rgba = context.getImageData(0, 0, THUMBNAIL_SIZE, THUMBNAIL_SIZE).data;
  const redChannel = rgba.filter((_, index) => index % 4 === 0);
  const threshold = Math.max(...redChannel) / 12;
  const foregroundIndices = [...redChannel.keys()].filter((index) => redChannel[index] > threshold);
  return [
    computeExtent(foregroundIndices.map((index) => index % THUMBNAIL_SIZE)),
    computeExtent(foregroundIndices.map((index) => Math.floor(index / THUMBNAIL_SIZE))),
  ];
}

/** Returns the downscaled bitmap. `width` and `height` are those of the source image. */
async function fetchPreview(photograph) {
  const response = await fetchResource(photograph, "preview.jpg");
  const [width, height] = response.headers.get("Picture-Size").split("x").map(Number);
  const preview = await decodeBitmap(response);
  return { preview, width, height, foregroundBounds: findForegroundBounds(preview) };
}

async function fetchContours(photograph) {
  if (!photograph.analysed) return { polygons: {}, regions: [] };
  const { polygons, outerIndices, stops: regions } = await (await fetchResource(photograph, "outlines")).json();
  return { polygons, outerIndices, regions };
}

const getCacheKey = ({ url, version }) => `${url} ${version}`;

/** Errors are ignored here. The request is repeated, and its error shown, when the case is opened. */
function startPrefetch(photograph) {
  return { preview: fetchPreview(photograph).catch(() => null), contours: fetchContours(photograph).catch(() => null) };
}

/** Prefetches `photographs`, and evicts every other cache entry. */
export function prefetchPhotographs(photographs) {
  prefetchCache = new Map(
    photographs.map((photograph) => {
      const cacheKey = getCacheKey(photograph);
      return [cacheKey, prefetchCache.get(cacheKey) ?? startPrefetch(photograph)];
    }),
  );
}

export async function getPreview(photograph) {
  return (await prefetchCache.get(getCacheKey(photograph))?.preview) ?? fetchPreview(photograph);
}

export async function getContours(photograph) {
  return (await prefetchCache.get(getCacheKey(photograph))?.contours) ?? fetchContours(photograph);
}
