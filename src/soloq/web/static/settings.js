// Loaded before the page is drawn, so that a chosen theme never flashes the other one.
const settings = {
  chosen: { theme: "auto", refresh: "2" },
  load() {
    try {
      Object.assign(this.chosen, JSON.parse(localStorage.getItem("soloq")));
    } catch {
      // Storage is blocked: choices last for this page only.
    }
    document.documentElement.dataset.theme = this.chosen.theme;
  },
  choose(name, value) {
    this.chosen[name] = value;
    document.documentElement.dataset.theme = this.chosen.theme;
    try {
      localStorage.setItem("soloq", JSON.stringify(this.chosen));
    } catch {}
  },
};
settings.load();
