for (const plot of document.querySelectorAll(".plot")) {
  const tips = JSON.parse(plot.dataset.tips);
  const marker = plot.querySelector(".marker"), output = plot.querySelector("output");
  const showNearest = (event) => {
    if (!tips.length) return;
    const box = plot.getBoundingClientRect();
    const distance = ([x, y]) => Math.hypot(
      box.left + x * box.width / 100 - event.clientX, (box.top + y * box.height / 100 - event.clientY) / 3);
    const [x, y, text] = tips.reduce((best, tip) => distance(tip) < distance(best) ? tip : best);
    output.textContent = text;
    marker.hidden = output.hidden = false;
    marker.style.cssText = `left:${x}%;top:${y}%`;
    output.style.cssText = `${x > 50 ? "right" : "left"}:0;${y > 50 ? "top" : "bottom"}:0`;
  };
  plot.addEventListener("pointermove", showNearest);
  plot.addEventListener("pointerdown", showNearest);
  plot.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") marker.hidden = output.hidden = true;
  });
}
