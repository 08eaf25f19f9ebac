// Lays each section out as panels, one for each shape and device, and draws those that come into sight.

const FIRST_PANELS = 12;
const measure = (name, unit, column, more) =>
  againstLength({ name, unit: () => unit, of: (row) => row[column], ...more });
const traffic = (row) => row.hbm_bytes ?? row.hbm_modelled_bytes;
const modelled = (row) => row.hbm_bytes === null;
const whole = (has, draw) => ({
  className: "plot tall",
  has,
  draw,
  partOf: (row) => row.dtype,
  titleOf: (dtype) => dtype,
});

const VIEWS = {
  throughput: againstLength({
    name: "Throughput",
    unit: (series) => (series.decode ? "TB/s" : "TFLOP/s"),
    of: (row, series) => (series.decode ? row.tb_per_s : row.tflops),
  }),
  time: measure("Time", "ms", "time_ms", { log: true }),
  prepared: againstLength({
    name: "Prepared",
    unit: () => "TFLOP/s, preparation aside",
    of: (row) => row.prepared_tflops ?? row.tflops,
  }),
  copyShare: againstLength({
    name: "Share of the copy rate",
    unit: () => "% of the copy rate",
    of: (row, series) => (series.decode && row.copy_share !== null ? 100 * row.copy_share : null),
  }),
  energy: measure("Energy", "joules a call", "joules", { log: true }),
  memory: measure("Memory", "peak memory", "peak_memory_bytes", { log: true, spell: size }),
  errorRatio: measure("Error ratio", "error / budget", "error_ratio", { log: true }),
  rmse: measure("RMSE", "RMSE", "rmse", { log: true }),
  maxError: measure("Largest error", "largest error", "max_abs_error", { log: true }),
  traffic: againstLength({
    name: "Bytes",
    unit: () => "HBM traffic",
    of: traffic,
    log: true,
    spell: size,
    modelled,
    floor: (row) => row.hbm_min_bytes,
  }),
  trafficRatio: againstLength({
    name: "Over the least",
    unit: () => "traffic / least",
    of: (row) => traffic(row) / row.hbm_min_bytes,
    log: true,
    modelled,
    floor: () => 1,
  }),
  vsBaseline: speedups("Against the baseline", "vs_baseline", (workload) => workload.baseline ?? "nothing"),
  vsBest: speedups("Against the best other kernel", "vs_best", () => "best other"),
  roofline: whole((row) => row.tflops > 0, roofline),
  tradeoff: whole((row) => row.vs_best && row.rmse > 0 && Number.isFinite(row.rmse), tradeoff),
};

const swept = results.filter((row) => row.series !== null).sort((a, b) => a.series - b.series || a.seq_k - b.seq_k);
const hiddenKernels = new Set();
const shapeFilter = element("input", {
  type: "search",
  placeholder: "Filter shapes, as in: causal 128",
  ariaLabel: "Filter the shapes",
});

const drawings = new WeakMap();
const inSight = new IntersectionObserver(
  (changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting && change.target.isConnected)) {
      inSight.unobserve(target);
      drawings.get(target)();
    }
  },
  { rootMargin: "300px" },
);

function panel(view, part, peers, workload) {
  const rows = peers.filter((row) => row.device === workload.device && [null, workload.regime].includes(row.regime));
  const title = element("h3", {}, view.titleOf?.(part) ?? data.series[part].label);
  if (data.workloads.length > 1) title.append(element("small", {}, workload.title));
  const target = rows.length
    ? element("div", { className: view.className })
    : element("p", { className: "empty" }, "No results here.");
  if (rows.length) {
    drawings.set(target, () => view.draw(target, rows, peers, workload));
    inSight.observe(target);
  }
  return element("div", { className: "card panel" }, title, target);
}

// A row of panels holds whole shapes, so that their devices stand side by side.
function panelsAcross(shapes, width) {
  const [devices, room] = [data.workloads.length, Math.max(1, Math.floor(width / 350))];
  if (devices > 1) return devices > room ? room : devices * Math.min(shapes, Math.floor(room / devices));
  return shapes === 4 && room === 3 ? 2 : Math.min(shapes, room);
}

function layOut(section) {
  const views = section.dataset.views.split(" ").map((name) => VIEWS[name]);
  const grid = element("div", { className: "panels" });
  const more = element("button", { className: "more" });
  const buttons = views.map((view) => element("button", { onclick: () => show(view) }, view.name));
  let current = views[0];

  function show(view = current) {
    current = view;
    buttons.forEach((button, index) => (button.ariaPressed = String(views[index] === view)));
    for (const old of grid.querySelectorAll(".panel > div")) {
      inSight.unobserve(old);
      window.Plotly?.purge(old);
    }
    const words = wordsOf(shapeFilter);
    const wanted = data.series.map((series) => words.every((word) => series.label.toLowerCase().includes(word)));
    const rows = swept.filter((row) => wanted[row.series] && !hiddenKernels.has(row.impl) && view.has(row));
    const waiting = [...groupBy(rows, view.partOf ?? ((row) => row.series))];
    grid.style.setProperty("--across", panelsAcross(waiting.length || 1, section.clientWidth));
    grid.replaceChildren(
      waiting.length ? "" : element("p", { className: "empty" }, "No result has this figure and matches the filter."),
    );
    more.onclick = () => {
      const next = waiting.splice(0, Math.ceil(FIRST_PANELS / data.workloads.length));
      grid.append(
        ...next.flatMap(([part, peers]) => data.workloads.map((workload) => panel(view, part, peers, workload))),
      );
      Object.assign(more, { hidden: !waiting.length, textContent: `Show more shapes (${waiting.length} left)` });
    };
    more.onclick();
  }

  if (views.length > 1) section.append(element("div", { className: "controls views" }, ...buttons));
  section.append(grid, more);
  return show;
}

const sections = [...document.querySelectorAll("[data-views]")].map(layOut);
const showAll = () => sections.forEach((show) => show());

function legendButton([impl, { color, glyph }]) {
  const mark = element("span", {}, glyph);
  mark.style.color = color;
  const button = element("button", { ariaPressed: "true", title: "Show or hide this kernel" }, mark, impl);
  button.onclick = () => {
    if (!hiddenKernels.delete(impl)) hiddenKernels.add(impl);
    button.ariaPressed = String(!hiddenKernels.has(impl));
    showAll();
  };
  return button;
}

const toolbar = document.getElementById("toolbar");
toolbar?.classList.add("controls");
toolbar?.append(...[...looks].map(legendButton), shapeFilter);
let typing;
shapeFilter.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(showAll, 150);
};
showAll();
