// Every page works as plain links and forms. This keeps it fresh, and acts without leaving it.
const $ = (selector, within = document) => within.querySelector(selector);
const picks = () => [...document.querySelectorAll("input[name=id][type=checkbox]")];
let live = true, latest = 0, refreshTimer, toastTimer;

async function load(address, options) {
  const response = await fetch(new URL(address, location.origin), options);
  const text = await response.text();
  return { response, text, page: new DOMParser().parseFromString(text, "text/html") };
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

function show({ response, page }, onlyBanner) {
  if (!$("#banner", page)) return warn(`The dashboard answered with status ${response.status}. Reload the page.`);
  warn($("#banner", page).textContent.trim());
  if (onlyBanner || response.status === 503) return;
  document.title = page.title;
  Idiomorph.morph($("main"), $("main", page), {
    callbacks: {
      beforeNodeMorphed: (node) => !node.matches?.("input[type=search], select:focus"),
      beforeAttributeUpdated: (name) => name !== "checked" && name !== "open",
    },
  });
  countPicks();
}

// Rows must not move under someone who is picking, confirming, copying or about to press a row's button.
const busy = () =>
  $("dialog").open || picks().some((box) => box.checked) || !getSelection().isCollapsed ||
  $(".shifting td button:focus-visible") || (matchMedia("(hover)").matches && $(".shifting td button:hover"));

function showPace() {
  const held = live && busy();
  Object.assign($(".live"), { ariaPressed: live, textContent: held ? "Held" : live ? "Live" : "Frozen" });
  $(".live").classList.toggle("held", Boolean(held));
}

async function refresh() {
  if (live && !document.hidden && !$("main > #question")) {
    const turn = ++latest;
    const waiting = "Still waiting for an answer, so what you see is not current.";
    const slow = setTimeout(() => $("#banner").hidden && warn(waiting), 5000);
    try {
      const loaded = await load(location.pathname + location.search, { signal: AbortSignal.timeout(60000) });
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
  refreshTimer = setTimeout(refresh, settings.chosen.refresh * 1000);
}

async function act(form, button) {
  const address = button.getAttribute("formaction") ?? form.getAttribute("action");
  const loaded = await load(address, { method: "POST", body: new URLSearchParams(new FormData(form, button)) });
  const { response, text, page } = loaded;
  if ($("#question", page)) {
    $("dialog").replaceChildren($("#question", page));
    return $("dialog").showModal();
  }
  $("dialog").close();
  const said = $("#toast", page);
  if (!response.redirected) return toast($(".empty p", page)?.textContent ?? text, true);
  latest++;
  picks().forEach((box) => (box.checked = false));
  history.replaceState(null, "", response.url);
  show(loaded);
  showPace();
  toast(said.textContent, said.className === "error");
}

document.addEventListener("submit", async (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (document.body.ariaBusy) return toast("The last action is still going on.");
  document.body.ariaBusy = "true";
  const slow = setTimeout(toast, 600, "Working…");
  try {
    await act(event.target, event.submitter);
  } catch {
    toast("The dashboard did not answer. Check whether the action took effect.", true);
  } finally {
    clearTimeout(slow);
    document.body.ariaBusy = null;
  }
});

function countPicks() {
  if (!$("#pick-all")) return;
  const picked = picks().filter((box) => box.checked).length;
  $("#pick-all").checked = picked > 0 && picked === picks().length;
  $("#pick-all").indeterminate = picked > 0 && picked < picks().length;
  $("#picked").hidden = !picked;
  $("#unpicked").hidden = Boolean(picked);
  $("#picked output").value = `${picked} selected`;
}

document.addEventListener("change", ({ target }) => {
  if (target.id === "pick-all") picks().forEach((box) => (box.checked = target.checked));
  if (target.matches("[data-setting]")) {
    settings.choose(target.dataset.setting, target.value);
    plan();
  }
  if (target.matches("select[data-jump]")) location.assign(target.value);
  countPicks();
});

document.addEventListener("click", (event) => {
  if (event.target.matches("dialog, dialog [data-close]")) {
    event.preventDefault();
    $("dialog").close();
  }
  if (event.target.matches(".live")) {
    live = !live;
    refresh();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog").open) return;
  if (event.target.matches("input[type=search], select")) return;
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
countPicks();
plan();
