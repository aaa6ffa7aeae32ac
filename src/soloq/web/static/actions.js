// Send a button's form without leaving the page, and make sure that one press is one action.
const REPEAT_MS = 600, REDRAW_MS = 300;
const UNANSWERED = "The dashboard did not answer. Check whether the action took effect.";
let lastPress = null, actingForm = null;

// After a press, another row or the opposite button takes the place of the one that was pressed.
function repeatsLastPress(event) {
  if (!lastPress || (performance.now() > lastPress.guardedUntil && event.detail < 2)) return false;
  const byKeyboard = event.detail === 0;
  if (byKeyboard) return event.target === lastPress.target;
  return Math.hypot(event.clientX - lastPress.x, event.clientY - lastPress.y) < SAME_SPOT_PX;
}

document.addEventListener("click", (event) => {
  const acts = event.target.form?.getAttribute("method") === "post" && event.target.type === "submit";
  if (repeatsLastPress(event)) {
    event.preventDefault();
    event.stopImmediatePropagation();
    // A double click selects text, which would hold the page still.
    getSelection().removeAllRanges();
  } else if (acts && event.pointerType === "touch" && justMoved(event.target.closest(ROW))) {
    // A mouse holds the list still by hovering. A finger cannot.
    event.preventDefault();
    toast("The list moved as you tapped. Nothing was done.", true);
  } else if (acts) {
    const { target, clientX: x, clientY: y } = event;
    lastPress = { target, x, y, guardedUntil: performance.now() + REPEAT_MS };
  } else if (event.target.matches("dialog, dialog [data-close]")) {
    event.preventDefault();
    lastPress = null;
    $("dialog").close();
  }
}, { capture: true });

document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && event.target.matches("button")) event.preventDefault();
});

function fieldsOf(form, button) {
  if (form === selection.form) return new URLSearchParams([...selection.ids].map((id) => ["id", id]));
  return new URLSearchParams(new FormData(form, button));
}

// Why an answer that is not an action's came instead. Only the server's own errors leave the outcome open.
function refusal({ response, text, page }) {
  if (response.status >= 500 && !$("#banner", page)) return UNANSWERED;
  const isPlain = response.headers.get("content-type")?.startsWith("text/plain");
  const other = [401, 403].includes(response.status) ? "You are not allowed to do this." : `The answer had status ${response.status}.`;
  const own = $("#banner", page) && ($("#banner", page).textContent || $(".empty p", page)?.textContent);
  return `Nothing was done. ${own || (isPlain ? text.slice(0, 300) : other)}`;
}

async function act(form, button) {
  const address = button?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = fieldsOf(form, button);
  if (form.id !== "question") actingForm = form;
  const loaded = await load(address, { method: "POST", body, headers: { "X-Soloq-Action": "1" }, redirect: "manual" });
  // Only a login page redirects. It comes back to this address, which leads on to the list.
  if (loaded.response.type === "opaqueredirect") return location.assign(address);
  if ($("#question", loaded.page)) {
    $("dialog").replaceChildren($("#question", loaded.page));
    if (!$("dialog").open) $("dialog").showModal();
    return $("dialog [data-close]").focus();
  }
  $("dialog").close();
  if (!loaded.response.ok || loaded.response.headers.get("content-type") !== "application/json") return toast(refusal(loaded), true);
  const done = JSON.parse(loaded.text);
  if (!done.keep_input) {
    latest++;
    const single = new URL(address, location.origin).searchParams.get("id");
    selection.set([...selection.ids].filter((id) => body.has("id") || decodeURIComponent(id) === single), false);
    actingForm.reset();
    history.replaceState(null, "", done.address);
  }
  // The action stands even if the page cannot be read now. The next refresh says so.
  // A refused form keeps its text, but gets the address of what is there now.
  if (!done.keep_input || [...actingForm.elements].some(isTypedIn)) await load(done.address).then(show, () => {});
  showPace();
  plan();
  toast(done.text, done.failed);
}

document.addEventListener("submit", async (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (document.body.ariaBusy) return toast("The last action is still going on.");
  document.body.ariaBusy = "true";
  $("#toast").textContent = "";
  const slow = setTimeout(toast, 600, "Working…");
  try {
    await act(event.target, event.submitter);
  } catch {
    toast(UNANSWERED, true);
  } finally {
    clearTimeout(slow);
    if ($("#toast").textContent === "Working…") $("#toast").textContent = "";
    document.body.ariaBusy = null;
    if (lastPress) lastPress.guardedUntil = Math.max(lastPress.guardedUntil, performance.now() + REDRAW_MS);
  }
});
