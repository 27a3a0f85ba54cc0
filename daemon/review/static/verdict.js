// The verdict form. A draft stays in sessionStorage until it is saved, so it survives a reload or a new login.

import { storeSaveNotice } from "./save-notice.js";
import { sendPost, username } from "./session.js";

const NETWORK_ERROR_MESSAGE = "The server did not answer. What you typed is kept: try again.";

/** Fills the form from the draft or, if there is none, from the reading that is being revised. */
function restoreFields(form, draftKey) {
  const fields = new URLSearchParams(sessionStorage.getItem(draftKey) ?? form.dataset.initial);
  for (const input of form.elements) {
    if (input.type === "radio" || input.type === "checkbox") input.checked = fields.has(input.name, input.value);
    else if (input.name && input.name !== "revision") input.value = fields.get(input.name) ?? "";
  }
}

function updateDiseaseLabels(root) {
  for (const list of root.querySelectorAll(".diseases")) {
    const labels = [...list.querySelectorAll("label:has(:checked)")].map((label) => label.textContent);
    const button = list.previousElementSibling;
    button.title = button.querySelector("output").value = labels.join(", ") || "Other disease";
  }
}

/** Resolves to true if the reviewer chooses to replace the verdict that `dialog` names. */
function confirmReplacement(dialog) {
  dialog.showModal();
  // `close` fires a frame after the dialog has closed, when it may be open again. `submit` and `cancel` fire before.
  return new Promise((resolve) => {
    dialog.onsubmit = ({ submitter }) => resolve(submitter.value === "replace");
    dialog.oncancel = () => resolve(false);
  });
}

/** Returns the form element. `onSaved` is called after the server has accepted the verdict. */
export function initializeVerdictForm(root, onSaved) {
  const form = root.querySelector("#verdict");
  const errorElement = form.querySelector(".fault");
  const saveButton = root.querySelector("#save");
  const replaceDialog = root.querySelector("#replace");
  const draftKey = `draft ${username} ${root.dataset.case}`;
  const serializeForm = () => new URLSearchParams(new FormData(form));

  /** Returns the server's error message, or "" on success. */
  async function submitVerdict() {
    const fields = serializeForm();
    if (replaceDialog) fields.set("replaced_verdict_id", replaceDialog.dataset.verdict);
    const response = await sendPost(form.action, fields);
    const body = await response.json();
    if (!response.ok) return body.detail;
    sessionStorage.removeItem(draftKey);
    storeSaveNotice(body.saved, root.dataset.case);
    onSaved();
    return "";
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (saveButton.disabled || (replaceDialog && !(await confirmReplacement(replaceDialog)))) return;
    saveButton.disabled = true;
    errorElement.textContent = await submitVerdict().catch(() => NETWORK_ERROR_MESSAGE);
    saveButton.disabled = !errorElement.textContent;
  };

  root.addEventListener("input", ({ target }) => {
    if (target.form !== form) return;
    errorElement.textContent = "";
    // An interval belongs to the outcome for which it was entered.
    if (target.name === "outcome") form.elements.recall_months.value = "";
    updateDiseaseLabels(root);
    sessionStorage.setItem(draftKey, serializeForm());
  });

  restoreFields(form, draftKey);
  updateDiseaseLabels(root);
  return form;
}
