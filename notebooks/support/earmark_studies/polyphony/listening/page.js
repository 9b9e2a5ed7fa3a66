// The browser half of page.py: it draws the `screen` trait and sends actions. It never receives a true count.

const PING_INTERVAL_MS = 2_000;
const REPLY_TIMEOUT_MS = 8_000;
// After this long without input the pings stop, so that the server can cull the kernel of an abandoned tab.
const INPUT_TIMEOUT_MS = 30 * 60_000;
const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_RADIUS_PX = 25;

const TEMPLATE = `
  <div data-id="notice" role="alert" hidden>
    <p><b data-id="reason"></b> Earlier answers are saved. To resume, <span data-id="remedy"></span>
    and sign in with the same code and age group.</p>
    <button data-id="reload">Reload</button>
  </div>
  <h2 data-id="title"></h2>
  <div data-id="body"></div>
  <p><b>Classes:</b> <span data-id="classes"></span></p>
  <img data-id="image" alt="Plot of the clip">
  <audio data-id="audio" controls autoplay></audio>
  <div data-screen="sign-in">
    <label>Code <input data-id="code" autocomplete="off" autocapitalize="none" spellcheck="false"></label>
    <label>Age group <select data-id="ageGroup"></select></label>
    <button data-id="signIn">Sign in</button>
  </div>
  <div data-screen="training">
    <label>Examples of <select data-id="category"></select></label>
    <button data-id="nextExample">Next example</button>
    <button data-id="nextStep">Next step</button>
    <button data-id="startTest">Start the test</button>
  </div>
  <div data-screen="test">
    <button data-id="replay">Play again</button>
    <label>Count <input data-id="count" inputmode="numeric" autocomplete="off" placeholder="1 to 6" size="6"></label>
    <span><button data-id="certain">Certain</button> <button data-id="uncertain">Uncertain</button></span>
  </div>
  <p data-id="error" role="alert" hidden></p>`;

function setOptions(select, values, selected) {
  select.replaceChildren(...values.map((value) => new Option(value, value)));
  select.value = selected;
}

function setMedia(element, bytes, type) {
  URL.revokeObjectURL(element.src);
  element.hidden = !bytes;
  if (bytes) element.src = URL.createObjectURL(new Blob([bytes], { type }));
  else element.removeAttribute("src");
}

function showError(elements, text) {
  elements.error.textContent = text;
  elements.error.hidden = !text;
  if (text) elements.error.scrollIntoView({ block: "nearest" });
}

function drawScreen(root, elements, screen) {
  elements.title.textContent = screen.title;
  elements.body.innerHTML = screen.body_html;
  for (const row of root.querySelectorAll("[data-screen]")) row.hidden = row.dataset.screen !== screen.name;
  setMedia(elements.image, screen.image, "image/png");
  setMedia(elements.audio, screen.audio, "audio/wav");
  elements.audio.load(); // stops the previous clip and resets `played`
  if (screen.name === "training") {
    // Arrow keys in the list change the category, so the list keeps the focus.
    if (document.activeElement !== elements.category) elements.nextExample.focus();
    setOptions(elements.category, screen.categories, screen.category);
  } else if (screen.name === "test") {
    elements.count.value = "";
    elements.count.focus();
  }
}

// The second click of a double click can land on the next screen, where the kernel would take it as new input.
function suppressRepeatedInput(root) {
  let previous = { timeStamp: -Infinity };
  const onClick = (event) => {
    if (event.detail === 0 || !event.target.closest("button, a")) return; // 0: activated by keyboard
    // Some touch browsers report `detail` 1 for both taps.
    const isSecondTap =
      event.timeStamp - previous.timeStamp < DOUBLE_CLICK_MS &&
      Math.hypot(event.screenX - previous.screenX, event.screenY - previous.screenY) < DOUBLE_CLICK_RADIUS_PX;
    if (event.detail > 1 || isSecondTap) {
      event.preventDefault();
      event.stopPropagation();
    } else previous = event;
  };
  root.addEventListener("click", onClick, { capture: true });
  root.addEventListener("input", () => (previous = { timeStamp: -Infinity }));
  root.addEventListener("mousedown", (event) => {
    if (event.detail > 1 && !event.target.closest("input, select")) event.preventDefault(); // keeps the focus
  });
  root.addEventListener("keydown", (event) => {
    if (event.repeat && ["Enter", " "].includes(event.key)) event.preventDefault();
  });
}

// Pings detect a lost kernel, and count as activity, so that the kernel of a page in use is not culled.
function monitorConnection(model, root, elements) {
  let lastInputTime = Date.now();
  let oldestPingTime = null;
  const showNotice = (reason) => {
    if (!elements.notice.hidden && elements.reason.textContent === reason) return;
    elements.reason.textContent = reason;
    elements.notice.hidden = false;
    elements.notice.scrollIntoView({ block: "nearest" });
  };
  const checkConnection = () => {
    if (model.get("screen").name === "end") return; // the score and the download need no kernel
    if (Date.now() - lastInputTime > INPUT_TIMEOUT_MS) return showNotice("Paused after 30 minutes without input.");
    oldestPingTime ??= Date.now();
    if (Date.now() - oldestPingTime > REPLY_TIMEOUT_MS) showNotice("Disconnected: the server does not respond.");
    model.send({ action: "ping" });
  };
  const onReply = () => {
    oldestPingTime = null;
    elements.notice.hidden = true;
  };

  const isVoila = "voila" in document.body.dataset;
  elements.remedy.textContent = isVoila ? "reload this page" : "run the notebook again";
  elements.reload.hidden = !isVoila;
  elements.reload.onclick = () => location.reload();
  for (const type of ["pointerdown", "keydown"]) root.addEventListener(type, () => (lastInputTime = Date.now()));
  model.on("msg:custom", onReply);
  const timer = setInterval(checkConnection, PING_INTERVAL_MS);
  return () => clearInterval(timer);
}

function bindControls(model, elements) {
  const sendAction = (action, fields = {}) => {
    showError(elements, "");
    model.send({ action, screen_id: model.get("screen").id, ...fields });
  };
  const signIn = () => sendAction("sign_in", { code: elements.code.value, age_group: elements.ageGroup.value });
  const submitAnswer = (certain) => {
    sendAction("answer", { count: elements.count.value, certain, played: elements.audio.played.length > 0 });
    elements.count.focus();
  };

  elements.signIn.onclick = signIn;
  elements.code.onkeydown = elements.ageGroup.onkeydown = (event) => {
    if (event.key !== "Enter" || event.repeat || event.isComposing) return;
    event.preventDefault();
    signIn();
  };
  elements.category.onchange = () => sendAction("select_category", { category: elements.category.value });
  elements.nextExample.onclick = () => sendAction("next_example");
  elements.nextStep.onclick = () => sendAction("next_step");
  elements.startTest.onclick = () => sendAction("start_test");
  elements.certain.onclick = () => submitAnswer(true);
  elements.uncertain.onclick = () => submitAnswer(false);
  elements.count.onkeydown = (event) => {
    if (event.key === "Enter" && !event.repeat) showError(elements, "Press Certain or Uncertain to answer.");
  };
  elements.replay.onclick = () => {
    showError(elements, "");
    elements.audio.currentTime = 0;
    elements.audio.play();
    elements.count.focus();
  };
}

function render({ model, el: root }) {
  root.classList.add("earmark-listening");
  root.dataset.lmSuppressShortcuts = "true"; // JupyterLab would take digits and letters as cell commands
  root.innerHTML = TEMPLATE;
  const elements = Object.fromEntries([...root.querySelectorAll("[data-id]")].map((node) => [node.dataset.id, node]));
  elements.classes.textContent = model.get("classes").join(", ");
  setOptions(elements.ageGroup, model.get("age_groups"), "");

  // The image loads after the focus is set, and can push the controls out of the viewport.
  elements.image.onload = () => root.querySelector("[data-screen]:not([hidden])")?.scrollIntoView({ block: "nearest" });
  bindControls(model, elements);
  suppressRepeatedInput(root);
  model.on("change:screen", () => drawScreen(root, elements, model.get("screen")));
  model.on("msg:custom", (reply) => reply.error && showError(elements, reply.error));
  drawScreen(root, elements, model.get("screen"));
  return monitorConnection(model, root, elements);
}

export default { render };
