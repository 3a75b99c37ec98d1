"""Pages as headless Chromium lays them out."""

import html
import json
import os
import re
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
_MEASURE = """
onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    all("details").forEach(part => part.open = true);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      text: page.body.innerText,
      scripts: all("script, [onerror]").length,
      pictures: all("img").map(picture => picture.naturalWidth),
      lines: all("path").map(path => path.getBoundingClientRect().width),
      requests: frame.contentWindow.performance.getEntriesByType("resource").length,
    };
  });
  document.body.innerHTML = "<pre></pre>";
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
"""


def laid_out(pages, folder):
    """What the browser makes of each (page, width), in one start."""
    frames = "".join(
        f'<iframe style="width:{width}px" srcdoc="{html.escape(page)}"></iframe>'
        for page, width in pages
    )
    file = folder / "frames.html"
    file.write_text(f"<meta charset=utf-8><script>{_MEASURE}</script>{frames}", encoding="utf-8")
    line = [CHROMIUM, *_FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom", file.as_uri()]
    shown = subprocess.run(line, capture_output=True, check=True, encoding="utf-8", timeout=120)
    return json.loads(html.unescape(re.search("<body><pre>(.*)</pre>", shown.stdout, re.DOTALL)[1]))
