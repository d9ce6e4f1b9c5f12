// Whose page this is. When they sign out, or somebody else signs in, nothing of theirs may stay.

import { forgetDrafts, restoreDrafts } from "./drafts.js";

const KEY = `plait.caller ${location.pathname}`;
let isConfirmed = false;

// A browser keeps a page that was left, and Back would show it as it was, to whoever has signed in since.
addEventListener("pagehide", () => (document.body.style.display = "none"));
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

/** The server now takes the page for the caller in `about`, or with `null`, for nobody. False if the page is leaving. */
export function confirmCaller(about) {
  const now = about && JSON.stringify([about.user_id, about.roles]);
  const isSame = now !== null && now === sessionStorage.getItem(KEY);
  if (now) sessionStorage.setItem(KEY, now);
  else sessionStorage.removeItem(KEY);
  if (!isSame) forgetDrafts();
  if (!isConfirmed) {
    isConfirmed = now !== null;
    if (isConfirmed) restoreDrafts();
    return true;
  }
  if (isSame) return true;
  // A new page has no panel, dialog or request of the old one. Until it comes, this one shows nothing.
  document.body.replaceChildren();
  history.replaceState(null, "", location.pathname + location.search);
  location.reload();
  return false;
}
