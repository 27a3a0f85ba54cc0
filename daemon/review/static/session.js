// Extends the login session on user activity, hides the page after the idle timeout, and reauthenticates in a dialog.

const HEARTBEAT_INTERVAL_MS = 45_000;
const IDLE_CHECK_INTERVAL_MS = 5000;

const loginDialog = document.querySelector("#unlock");
const loginForm = loginDialog.querySelector("form");
const idleTimeoutMs = document.body.dataset.idleMinutes * 60_000;

let lastActivityTime = Date.now();
let lastHeartbeatTime = Date.now();
let pendingLogin = null;
let pendingPostCount = 0;
let lastPostSettled = Promise.resolve();

export const username = loginForm.elements.name.value;
export const heartbeat = {
  getUrl: () => "/alive",
  onResponse() {},
  async sendRequest() {
    // A pending request extends the session too. If it saves a verdict, a renewal after it would claim the case again.
    if (pendingPostCount) return;
    lastHeartbeatTime = Date.now();
    await sendPost(heartbeat.getUrl()).then(heartbeat.onResponse, () => {});
  },
};

function postWithCsrfToken(url, fields) {
  const body = new URLSearchParams(fields);
  body.set("csrf", loginForm.elements.csrf.value);
  return fetch(url, { method: "POST", body, redirect: "manual" });
}

async function fetchLoginState() {
  return (await fetch("/login/state")).json();
}

/** Updates the page's CSRF token. Returns true if the session still belongs to this page's user. */
async function refreshCsrfToken() {
  const loginState = await fetchLoginState();
  if (loginState.name && loginState.name !== username) return false;
  for (const input of document.querySelectorAll("[name=csrf]")) input.value = loginState.csrf;
  return loginState.name === username;
}

/** Returns an error message, or "" on success. */
async function submitLogin() {
  const { csrf } = await fetchLoginState();
  const body = new URLSearchParams({ csrf, name: username, password: loginForm.elements.password.value });
  const response = await fetch("/login", { method: "POST", body, redirect: "manual" });
  if (response.type === "opaqueredirect" && (await refreshCsrfToken())) return "";
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return page.querySelector(".fault")?.textContent || "That did not work. Try again.";
}

/** Hides the page and shows the login dialog. Concurrent callers share one promise, which resolves on login. */
function promptForLogin() {
  pendingLogin ??= new Promise((resolve) => {
    document.body.classList.add("locked");
    loginDialog.showModal();
    loginDialog.onclose = () => pendingLogin && loginDialog.showModal();
    loginForm.onsubmit = async (event) => {
      event.preventDefault();
      const errorMessage = await submitLogin().catch(() => "The server cannot be reached.");
      loginForm.querySelector(".fault").textContent = errorMessage;
      loginForm.elements.password.value = "";
      if (errorMessage) return;
      pendingLogin = null;
      lastActivityTime = Date.now();
      document.body.classList.remove("locked");
      loginDialog.close();
      resolve();
    };
  });
  return pendingLogin;
}

/** Calls `sendRequest`. On status 401 or 403, restores the session and calls it once more. */
async function sendWithReauthentication(sendRequest) {
  const response = await sendRequest();
  if (response.status !== 401 && response.status !== 403) return response;
  if (!(await refreshCsrfToken())) await promptForLogin();
  return sendRequest();
}

export const sendGet = (url, options) => sendWithReauthentication(() => fetch(url, options));
export const waitForPendingPosts = () => lastPostSettled;

/** Sends the request after all earlier POST requests, so that a claim's renewal cannot overtake its release. */
export function sendPost(url, fields) {
  pendingPostCount += 1;
  const response = lastPostSettled.then(() => sendWithReauthentication(() => postWithCsrfToken(url, fields)));
  lastPostSettled = response.catch(() => {}).then(() => void (pendingPostCount -= 1));
  return response;
}

const isIdle = () => Date.now() - lastActivityTime > idleTimeoutMs;

function recordActivity() {
  if (pendingLogin || isIdle()) return void promptForLogin();
  lastActivityTime = Date.now();
  if (lastActivityTime - lastHeartbeatTime > HEARTBEAT_INTERVAL_MS) heartbeat.sendRequest();
}

for (const eventType of ["keydown", "pointerdown", "pointermove", "wheel"]) {
  addEventListener(eventType, recordActivity, { passive: true });
}
setInterval(() => isIdle() && promptForLogin(), IDLE_CHECK_INTERVAL_MS);
document.querySelector("#logout")?.addEventListener("submit", async (event) => {
  event.preventDefault();
  sessionStorage.clear();
  // A login in another tab replaces the cookie, and so invalidates this page's CSRF token.
  const { csrf } = await fetchLoginState().catch(() => ({ csrf: event.target.elements.csrf.value }));
  event.target.elements.csrf.value = csrf;
  event.target.submit();
});
// A page restored from the back/forward cache would show patient data after logout, and without an audit log entry.
addEventListener("pageshow", (event) => event.persisted && location.reload());
