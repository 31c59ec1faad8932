"""Every view of a crowded workspace, as Chromium draws it on a laptop."""

import pytest

from tests.console.screenshots import LAPTOP, crowded
from tests.support.consoles import visit

# WCAG 2's ratio for each piece of text, against the backgrounds and through the opacities of the elements around it.
# A canvas turns any CSS colour into numbers. Disabled controls are exempt.
_CONTRASTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true}), known = {};
    const parsed = (colour) => known[colour] ??= (() => {
        canvas.clearRect(0, 0, 1, 1);
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255);
    })();
    const over = (top, under, share) => [0, 1, 2].map((n) => top[n] * share + under[n] * (1 - share));
    const painted = ([style, ...inner], under, ink) => {
        if (!style) return ink ? over(ink, under, ink[3]) : under;
        const ground = parsed(style.backgroundColor);
        return over(painted(inner, over(ground, under, ground[3]), ink), under, style.opacity);
    };
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
    const found = [];
    for (const details of document.querySelectorAll("details")) details.open = true;
    for (const element of document.body.querySelectorAll("*")) {
        const texts = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
        const inks = texts.length || element.value ? [getComputedStyle(element)] : [];
        if (element.placeholder) inks.push(getComputedStyle(element, "::placeholder"));
        if (element.matches(":disabled, title, option, [type=hidden], [type=range]")) continue;
        const styles = [];
        for (let each = element; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
        for (const style of inks) {
            const ink = parsed(element instanceof SVGElement ? style.fill : style.color);
            const both = [ink, null].map((each) => luminance(painted(styles, [1, 1, 1], each)) + 0.05);
            found.push([Math.max(...both) / Math.min(...both), element.outerHTML.slice(0, 90)]);
        }
    }
    return found;
}"""
_AA = 4.5


@pytest.mark.timeout(900)
def test_all_text_has_contrast_and_the_charts_leave_the_events_in_view(mount, work, console, browser):
    with crowded(mount, work) as views, browser.new_context(viewport=LAPTOP) as context:
        page, faint = context.new_page(), set()
        context.route("**/assets/live.js", lambda route: route.fulfill(content_type="text/javascript"))  # holds still
        page.goto(console.url)
        assert (page.locator(".lanes .actor").count(), page.locator(".graph .names a").count()) == (8, 7)
        assert page.locator(".events").first.bounding_box()["y"] < LAPTOP["height"] * 0.55
        assert page.locator(".event").nth(3).bounding_box()["y"] < LAPTOP["height"] - 40

        for name, target in views.items():
            visit(page, console, target)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
            page.evaluate("for (const each of document.querySelectorAll('.actions')) each.style.opacity = 1")
            for look in ("light", "dark"):
                page.emulate_media(color_scheme=look)
                found = page.evaluate(_CONTRASTS)
                assert len(found) > 20
                faint |= {(look, round(ratio, 2), element) for ratio, element in found if ratio < _AA}
        assert not faint, "\n".join(map(str, sorted(faint)))

        page.locator("h1").evaluate("h1 => h1.style.opacity = 0.3")
        assert sum(ratio < _AA for ratio, _ in page.evaluate(_CONTRASTS)) == 1
