// Every page works as plain links and forms. This keeps it fresh.
const $ = (selector, within = document) => within.querySelector(selector);
let live = true, latest = 0, refreshTimer, toastTimer;
const SAME_SPOT_PX = 12;
const ROW = "tbody tr, [data-rows]", ROW_BUTTON = `:is(${ROW}) button`;
const movedAt = new WeakMap();
// By position on the screen, since a notice that appears above a list also moves its rows.
const rowTops = () =>
  new Map([...document.querySelectorAll(ROW)].map((row) => [row, { id: row.id, top: row.getBoundingClientRect().top }]));
const justMoved = (row) => performance.now() - movedAt.get(row) < 500;

async function load(address, options) {
  const response = await fetch(new URL(address, location.origin), options);
  const text = await response.text();
  const isPage = response.headers.get("content-type")?.startsWith("text/html");
  return { response, text, page: new DOMParser().parseFromString(isPage ? text : "", "text/html") };
}

function warn(text) {
  const banner = $("#banner");
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !text;
  document.body.classList.toggle("stale", Boolean(text));
}

function toast(text, failed) {
  Object.assign($("#toast"), { textContent: text, className: failed ? "error" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").textContent = ""), failed ? 12000 : 5000);
}

const isTypedIn = (field) => field.matches("input:not([type=checkbox]), textarea") && field.value !== field.defaultValue;

// Whether someone has typed or chosen in this field, or is about to.
function isInUse(node) {
  // A half-filled form keeps its address, which names what was shown when the typing began.
  if (node.matches?.("form[method=post]")) return !document.body.ariaBusy && [...node.elements].some(isTypedIn);
  if (!node.matches?.("input:not([type=hidden], [type=checkbox]), textarea, select")) return false;
  if (node.options) return node.matches(":focus") || [...node.options].some((option, index) => index && option.selected !== option.defaultSelected);
  return node.value !== node.defaultValue || (node.matches(":focus") && !document.body.ariaBusy);
}

// The subject of the page is gone. What was last seen of it stays, under the notice.
function showEnd(notice) {
  for (const control of document.querySelectorAll("main form, main button")) control.remove();
  $("main").prepend(notice);
  $("main").toggleAttribute("data-still", true);
}

function show({ response, page }, onlyBanner) {
  if (!$("#banner", page) && response.redirected) return warn("You are logged out. Reload the page to log in.");
  if (!$("#banner", page)) return warn(`The dashboard answered with status ${response.status}. Reload the page.`);
  warn($("#banner", page).textContent.trim());
  if (onlyBanner || response.status === 503) return;
  if ($("#ended", page) && !$("#ended") && !document.body.ariaBusy) return showEnd($("#ended", page));
  document.title = page.title;
  const before = rowTops(), scope = selection.form?.dataset.scope;
  Idiomorph.morph($("main"), $("main", page), {
    callbacks: {
      beforeNodeMorphed: (node) => node.id !== "picked" && !isInUse(node),
      beforeAttributeUpdated: (name) => name !== "checked" && name !== "open",
    },
  });
  for (const [row, { id, top }] of rowTops()) {
    const was = before.get(row);
    if (was?.id !== id || Math.abs(was.top - top) >= SAME_SPOT_PX) movedAt.set(row, performance.now());
  }
  selection[selection.form?.dataset.scope === scope ? "show" : "load"]();
}

const searching = () => $("[data-searching]") && !document.hidden && $("#banner").hidden;

// Rows must not move under someone who is picking, confirming, copying or about to press a row's button.
const busy = () =>
  $("dialog").open || (!searching() && selection.boxes().some((box) => box.checked)) || !getSelection().isCollapsed ||
  $(`${ROW_BUTTON}:focus-visible`) || (matchMedia("(hover)").matches && $(`${ROW_BUTTON}:hover, td:hover button`));

function showPace() {
  const held = live && busy();
  Object.assign($(".live"), { ariaPressed: live, textContent: held ? "Held" : live ? "Live" : "Frozen" });
  $(".live").classList.toggle("held", Boolean(held));
}

async function refresh() {
  if (live && !document.hidden && !$("main > #question, [data-still]")) {
    const turn = ++latest;
    const waiting = "Still waiting for an answer, so what you see is not current.";
    const slow = setTimeout(() => $("#banner").hidden && warn(waiting), 5000);
    try {
      const options = { headers: { "X-Soloq-Refresh": "1" }, signal: AbortSignal.timeout(60000) };
      const loaded = await load(location.pathname + location.search, options);
      if (turn === latest) show(loaded, !live || busy());
    } catch {
      warn("The dashboard is not answering, so what you see is not current. Trying again…");
    }
    clearTimeout(slow);
  }
  showPace();
  plan();
}

function plan() {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refresh, live && searching() && !busy() ? 30 : settings.chosen.refresh * 1000);
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-setting]")) {
    settings.choose(target.dataset.setting, target.value);
    plan();
  }
  if (target.matches("select[data-jump]")) location.assign(target.value);
});

// The cross in a search box empties it, and sends nothing.
document.addEventListener("search", ({ target }) => {
  if (target.matches(".filters input") && !target.value && target.defaultValue) target.form.requestSubmit();
}, { capture: true });

document.addEventListener("click", (event) => {
  if (event.target.matches(".live")) {
    live = !live;
    refresh();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog").open) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) return;
  const step = { j: 1, k: -1 }[event.key];
  const row = event.target.closest("tbody tr");
  if (event.key === "/") {
    $("#find").focus();
  } else if (step) {
    const rows = [...document.querySelectorAll("tbody tr:has(a)")];
    rows[rows.indexOf(row) + step]?.querySelector("a").focus();
  } else if (event.key === "x") {
    row?.querySelector("input[type=checkbox]")?.click();
  } else if (event.key === "Enter" && event.target.matches("input[type=checkbox]")) {
    // The browser would press the selection's first button, unasked.
  } else return;
  event.preventDefault();
});

document.addEventListener("pointermove", ({ target, clientX }) => {
  const plot = target.closest?.(".plot"), tip = $("#tip");
  const [names, ...points] = plot ? JSON.parse(plot.dataset.readings) : [];
  tip.hidden = !points.length;
  if (tip.hidden) return;
  const box = plot.getBoundingClientRect();
  const distance = ([place]) => Math.abs(box.left + (box.width * place) / 100 - clientX);
  const [place, label, ...values] = points.reduce((a, b) => (distance(a) <= distance(b) ? a : b));
  const when = typeof label === "number" ? new Date(label * 1000).toLocaleTimeString() : label;
  tip.textContent = [when, ...values.map((value, index) => `${names[index]}: ${value}`)].join("\n");
  const half = tip.offsetWidth / 2;
  tip.style.left = `${Math.max(half, Math.min(box.left + (box.width * place) / 100, innerWidth - half))}px`;
  tip.style.top = `${box.top - 4}px`;
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (const select of document.querySelectorAll("[data-setting]")) select.value = settings.chosen[select.dataset.setting];
for (const tab of document.querySelectorAll("nav > [aria-current]")) {
  tab.parentNode.scrollLeft = tab.offsetLeft - (tab.parentNode.clientWidth - tab.offsetWidth) / 2;
}
plan();
