// Passes the confirmation of a saved verdict, with a link to its case, to the next page through sessionStorage.

const STORAGE_KEY = "save notice";

export function storeSaveNotice(message, caseUrl) {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ message, caseUrl }));
}

/** Displays and removes the stored notice, if there is one. Returns the notice element. */
export function showSaveNotice(root) {
  const element = root.querySelector("#saved");
  const notice = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  sessionStorage.removeItem(STORAGE_KEY);
  if (notice) {
    element.prepend(`${notice.message} `);
    element.querySelector("a").href = notice.caseUrl;
    element.hidden = false;
  }
  return element;
}
