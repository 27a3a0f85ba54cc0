// Refreshes the photographer's list of studies.

import { sendGet } from "./session.js";

const REFRESH_INTERVAL_MS = 500;
const OFFLINE_TIMEOUT_MS = 10_000;

async function refreshStudies() {
  const list = document.querySelector("#studies");
  const response = await sendGet(`/arrivals/studies?version=${list.dataset.version}`, {
    headers: { "X-Background-Request": "1" },
    signal: AbortSignal.timeout(OFFLINE_TIMEOUT_MS),
  });
  if (!response.ok) throw new Error(`Status ${response.status}`);
  if (response.status !== 204) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    list.replaceWith(page.querySelector("#studies"));
    const announcement = document.querySelector("#announcement");
    const latestAdvice = document.querySelector(".advice")?.textContent ?? "";
    if (announcement.textContent !== latestAdvice) announcement.textContent = latestAdvice;
  }
}

async function refreshRepeatedly() {
  const isOnline = await refreshStudies().then(() => true, () => false);
  document.querySelector("#offline").hidden = isOnline;
  setTimeout(refreshRepeatedly, REFRESH_INTERVAL_MS);
}

refreshRepeatedly();
