// Load SEG files with cornerstone's adapters, as OHIF does, and print each one's pixel count by segment label.
// Usage: node count-segment-pixels.js '[{"segPath": "...", "source": {"Rows": 1, ...}}, ...]'
import { readFileSync } from "node:fs";
import { adaptersSEG } from "@cornerstonejs/adapters";
import { cache, metaData } from "@cornerstonejs/core";

const SOURCE_IMAGE_ID = "photograph:1";
let source;

// The plane has the defaults that OHIF supplies for an image without patient coordinates.
const getSourceModules = () => ({
  instance: source,
  generalImageModule: { sopInstanceUID: source.SOPInstanceUID },
  generalSeriesModule: { seriesInstanceUID: source.SeriesInstanceUID },
  imagePixelModule: { rows: source.Rows, columns: source.Columns, samplesPerPixel: 3, bitsAllocated: 8 },
  imagePlaneModule: {
    rows: source.Rows,
    columns: source.Columns,
    rowCosines: [1, 0, 0],
    columnCosines: [0, 1, 0],
    imagePositionPatient: [0, 0, 0],
    rowPixelSpacing: 1,
    columnPixelSpacing: 1,
  },
});
metaData.addProvider((type, imageId) => (imageId === SOURCE_IMAGE_ID ? getSourceModules()[type] : undefined));

async function countSegmentPixels(segPath) {
  const { labelMapImages, segMetadata } = await adaptersSEG.Cornerstone3D.Segmentation.createFromDICOMSegBuffer(
    [SOURCE_IMAGE_ID],
    new Uint8Array(readFileSync(segPath)).buffer,
    { metadataProvider: metaData },
  );
  const counts = Object.fromEntries(segMetadata.data.filter(Boolean).map((segment) => [segment.SegmentLabel, 0]));
  for (const labelMap of labelMapImages.flat()) {
    for (const segmentNumber of labelMap.getPixelData()) {
      if (segmentNumber) counts[segMetadata.data[segmentNumber].SegmentLabel] += 1;
    }
  }
  cache.purgeCache();
  return counts;
}

const results = [];
for (const input of JSON.parse(process.argv[2])) {
  source = input.source;
  results.push(await countSegmentPixels(input.segPath));
}
console.log(JSON.stringify(results));
