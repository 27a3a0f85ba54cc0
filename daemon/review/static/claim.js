// Renews the claim on a case while its page is in use. Each response also lists the photographs to prefetch.

import { prefetchPhotographs } from "./images.js";
import { heartbeat } from "./session.js";

/** Points the session heartbeat at the case's claim URL. Returns a function that renews the claim immediately. */
export function configureClaimRenewal(root) {
  // An inert case is being left, so its claim must not be renewed.
  heartbeat.getUrl = () => (root.inert ? "/alive" : root.dataset.claim);
  heartbeat.onResponse = async (response) => {
    if (!response.ok || root.inert) return;
    const { barred: conflictMessage, ahead: nextPhotographs } = await response.json();
    Object.assign(root.querySelector("#barred"), { textContent: conflictMessage, hidden: !conflictMessage });
    prefetchPhotographs(nextPhotographs);
  };
  return heartbeat.sendRequest;
}
