import shutil

import pytest

import stillhouse

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MEDIA = """() => Promise.all([
    ...[...document.images].map(image => image.decode().then(() => image.naturalWidth)),
    ...[...document.querySelectorAll('audio')].map(audio => audio.play().then(() => audio.duration)),
])"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_reports_raise_no_error_fetch_nothing_and_show_their_media(
    text_run, speech_run, vision_run, masked_run, tmp_path
):
    driver = pytest.importorskip("playwright.sync_api")
    runs = {text_run: 0, speech_run: 2, vision_run: 2, masked_run: 0}
    files = {run / "report.html": media for run, media in runs.items()}
    files[stillhouse.report([speech_run, masked_run], tmp_path / "both.html")] = 2
    with driver.sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--autoplay-policy=no-user-gesture-required"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=flags).new_page(offline=True)
        complaints, requests = [], []
        page.on("console", lambda message: complaints.append(message.text))  # a request that is blocked shows here
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 400, "height": 800})
        for file, media in files.items():
            page.goto(file.as_uri())
            sizes = page.evaluate(MEDIA)
            assert len(sizes) == media and all(size > 0 for size in sizes)
            assert page.locator("svg").last.bounding_box()["height"] > 100
            assert page.evaluate("document.documentElement.scrollWidth") == 400
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri() for file in files]
