"""Drives the browsers that are installed, without a screen or a network."""

import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

# Selenium would otherwise download what is missing, and report its use.
os.environ |= {"SE_OFFLINE": "true", "SE_AVOID_STATS": "true"}

_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def start_chromium(downloads):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    # Chromium's sandbox refuses to start as root.
    for flag in _CHROMIUM_FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def start_firefox(downloads):
    browser = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver")
    if not (browser and driver):
        pytest.skip("needs firefox and geckodriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = browser
    options.add_argument("--headless")
    options.set_preference("network.proxy.type", 0)
    options.set_preference("network.dns.disabled", True)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


STARTERS = {"chromium": start_chromium, "firefox": start_firefox}

# A canvas turns any CSS colour into what the screen shows.
_COLOURS = """
const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
function rgba(fillStyle) {
  pen.reset();
  Object.assign(pen, { fillStyle }).fillRect(0, 0, 1, 1);
  return [...pen.getImageData(0, 0, 1, 1).data];
}
function behind(node) {
  const colour = rgba(getComputedStyle(node).backgroundColor);
  return colour[3] ? colour : behind(node.parentElement);
}
const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
return [
  ...all("body *").filter(hasText).map((node) => [node, "color"]),
  ...all("path").map((node) => [node, "stroke"]),
].map(([node, part]) => [rgba(getComputedStyle(node)[part]), behind(node)]);
"""

_BOXES = """
return all(arguments[0]).flatMap((node, position) => {
  const { x, y, width, height } = node.getBoundingClientRect();
  const shows = width && y + height > 0 && y < innerHeight;
  return shows ? [[node.id || position, [x, y, width, height].map(Math.round)]] : [];
});
"""

_IS_UNCOVERED = """
const [node] = all(arguments[0]);
const { left, right, top, bottom } = node.getBoundingClientRect();
const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
return corners.every((at) => node.contains(document.elementFromPoint(...at)));
"""


class Tab:
    """A new tab. Its methods take CSS selectors, and `share` is how far across an element."""

    def __init__(self, driver, downloads):
        self.driver, self._downloads = driver, downloads
        self._first = driver.current_window_handle
        driver.switch_to.new_window("tab")

    def open(self, path):
        self.driver.get(path.as_uri())
        self.run("window.errors = []; onerror = (message) => errors.push(message)")

    def close(self):
        errors = self.run("localStorage.clear(); return window.errors")
        self.driver.close()
        self.driver.switch_to.window(self._first)
        assert not errors

    def set_screen(self, width, height, *, touch=False, scheme="light"):
        """Firefox takes only the size, and has a least width."""
        if self.driver.name == "firefox":
            bars = self.run("return outerHeight - innerHeight")
            self.driver.set_window_size(width, height + bars)
            return
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": touch})
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [colours]})

    def run(self, script, *arguments):
        find_all = "const all = (selector) => [...document.querySelectorAll(selector)];"
        return self.driver.execute_script(find_all + script, *arguments)

    def stop_clock(self):
        """From now on, only the script `tick(milliseconds)` draws a frame."""
        self.run("""
            window.requestAnimationFrame = (callback) => { window.tick = callback; return 1; };
            window.cancelAnimationFrame = () => { window.tick = () => {}; };""")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return self.run("return all(arguments[0]).map((node) => node.textContent)", selector)

    def text(self, selector):
        return self.texts(selector)[0]

    def colours(self):
        """Of each text and line, with that of its background."""
        return self.run(_COLOURS)

    def boxes(self, selector):
        """Where each element that shows lies in the window, by its id or else its position."""
        return dict(self.run(_BOXES, selector))

    def is_uncovered(self, selector):
        return self.run(_IS_UNCOVERED, selector)

    def settle(self):
        """The page gets input, scrolling and new sizes with its next frame."""
        self.driver.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        )

    def click(self, selector, share=None):
        node = self.find(selector)
        if share is None:
            node.click()
        else:
            across = round((share - 0.5) * node.rect["width"])
            mouse = ActionChains(self.driver, duration=0)
            mouse.move_to_element_with_offset(node, across, 0).click().perform()

    def touch(self, selector, share=0.5, by=None):
        """A tap, or a drag by so many pixels."""
        box = self.run("return all(arguments[0])[0].getBoundingClientRect().toJSON()", selector)
        start = np.array([box["x"] + share * box["width"], box["y"] + box["height"] / 2])
        moves = [("touchMove", [at]) for at in np.linspace(start, start + by, 6)[1:]] if by else []
        for kind, fingers in [("touchStart", [start]), *moves, ("touchEnd", [])]:
            event = {"type": kind, "touchPoints": [{"x": x, "y": y} for x, y in fingers]}
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        self.settle()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def type(self, selector, text):
        """In place of what the field holds."""
        node = self.find(selector)
        node.send_keys(Keys.END, Keys.BACKSPACE * len(node.get_property("value")), text)

    def choose(self, selector, value):
        Select(self.find(selector)).select_by_value(value)

    def download(self, selector):
        def finished(_):
            new = set(self._downloads.glob("*.txt")) - before
            return next((path for path in new if path.stat().st_size), None)

        before = set(self._downloads.iterdir())
        self.click(selector)
        return WebDriverWait(self.driver, 60, 0.05).until(finished)


def contrast(*colours):
    """The ratio of WCAG 2, between two colours in sRGB."""
    levels = np.array(colours)[:, :3] / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)
