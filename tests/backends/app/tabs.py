"""A user at the page."""

from playwright.sync_api import expect

from tests.support.engines import PATIENCE

expect.set_options(timeout=1000 * PATIENCE)

# The page's own policy blocks a request before it could be seen as one.
_REPORT_BLOCKED = "addEventListener('securitypolicyviolation', event => blocked(event.blockedURI))"


class Tab:
    def __init__(self, browser, url):
        self.foreign = []
        self._context = browser.new_context(viewport={"width": 1100, "height": 760})
        self._context.set_default_timeout(1000 * PATIENCE)
        self._context.route(lambda address: not address.startswith(f"{url}/"), self._refuse)
        self._context.expose_function("blocked", lambda address: self.foreign.append(address))
        self._context.add_init_script(_REPORT_BLOCKED)
        self.page = self._context.new_page()
        self.page.goto(url)
        self.box = self.page.locator("#message textarea")
        self.status = self.page.locator("#status")
        self.questions = self.page.locator("#chat .user .verbatim")
        self.answers = self.page.locator("#chat .bot .verbatim")
        expect(self.box).to_be_editable()

    def _refuse(self, route):
        self.foreign.append(route.request.url)
        route.abort()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        """The whole answer."""
        turns = self.answers.count()
        self.send(text)
        expect(self.answers).to_have_count(turns + 1)
        return self.finished_answer()

    def finished_answer(self):
        expect(self.page.locator("#retry")).to_be_enabled()
        return self.answers.last.text_content()

    def see_the_answer_grow(self):
        for _ in range(3):
            expect(self.answers.last).not_to_have_text(self.answers.last.text_content())

    def attach(self, path):
        thumbnails = self.page.locator("#message .thumbnail-item")
        count = thumbnails.count()
        self.page.locator("#message input[type=file]").set_input_files(path)
        expect(thumbnails).to_have_count(count + 1)

    def press(self, button):
        self.page.locator(f"#{button}").click()

    def control(self, name):
        return self.page.locator(f"#{name} input[type=number]")

    def close(self):
        self._context.close()
