// The list of prior studies. Those in the database are listed immediately, and the rest when the PACS responds.

import { sendGet } from "./session.js";

const INITIAL_POLL_INTERVAL_MS = 200;
const MAX_POLL_INTERVAL_MS = 3000;
const FAILED_QUERY_RESULT = { visits: [], warnings: ["The PACS could not be asked."] };

/** Polls with exponential backoff. The server responds with null while its PACS query is in progress. */
async function pollPacsStudies(root) {
  let intervalMs = INITIAL_POLL_INTERVAL_MS;
  while (root.isConnected) {
    const response = await sendGet(`${root.dataset.case}/earlier`);
    const queryResult = response.ok ? await response.json() : FAILED_QUERY_RESULT;
    if (queryResult) return queryResult;
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
    intervalMs = Math.min(2 * intervalMs, MAX_POLL_INTERVAL_MS);
  }
  return FAILED_QUERY_RESULT;
}

function createStudyElement(study) {
  const element = document.querySelector("#visit").content.firstElementChild.cloneNode(true);
  const button = element.querySelector("button");
  button.querySelector("b").textContent = study.relation === "Earlier" ? study.title : `${study.relation}: ${study.title}`;
  button.querySelector("small").textContent = study.verdict;
  element.querySelector(".note").textContent = (study.findings ?? []).map((finding) => `${finding}\n`).join("");
  if (study.case) Object.assign(element.querySelector("a"), { href: `/cases/${study.case}`, hidden: false });
  for (const image of button.querySelectorAll("img")) {
    const photograph = study.photographs.find(({ eye, url }) => url && eye === image.dataset.eye);
    if (photograph) image.src = `${photograph.url}/preview.jpg`;
  }
  return element;
}

/** Studies have a date but no time, so one of the same day, or without a date, may be the later. */
function describeRelation(studyDate, caseDate) {
  if (!studyDate || !caseDate) return "Other visit";
  return studyDate === caseDate ? "Same day" : "Earlier";
}

/** `onSelect` receives the selected study, or undefined when the selection is cleared. */
export async function initializePriorStudies(root, caseView, onSelect) {
  const listElement = root.querySelector("#visits");
  const statusElement = root.querySelector("#visits-state");
  const cycleButton = root.querySelector("#earlier");
  const studies = [];
  let selectedStudy;

  function selectStudy(study) {
    selectedStudy = study;
    onSelect(study);
    for (const listedStudy of studies) listedStudy.button.ariaPressed = listedStudy === study;
  }

  function addStudies(newStudies) {
    for (const study of newStudies) {
      study.relation = describeRelation(study.date, caseView.date);
      study.element = createStudyElement(study);
      study.button = study.element.querySelector("button");
      study.button.onclick = () => selectStudy(study === selectedStudy ? undefined : study);
    }
    studies.push(...newStudies);
    studies.sort((first, second) => second.date.localeCompare(first.date));
    listElement.replaceChildren(...studies.map((study) => study.element));
    cycleButton.disabled = !studies.length;
    cycleButton.querySelector("output").value = studies.length;
  }

  cycleButton.onclick = () => selectStudy(studies[studies.indexOf(selectedStudy) + 1]);
  addStudies(caseView.earlier);
  const { visits: pacsStudies, warnings } = await pollPacsStudies(root).catch(() => FAILED_QUERY_RESULT);
  addStudies(pacsStudies);
  cycleButton.title = statusElement.textContent = warnings.join(" ") || (studies.length ? "" : "None was found.");
  for (const element of [statusElement, cycleButton]) element.classList.toggle("warned", warnings.length > 0);
}
