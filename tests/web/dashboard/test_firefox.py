"""The tests that depend most on the browser, again in Firefox."""

import pytest

from tests.support.tools import tool
from tests.web.dashboard import test_access, test_actions, test_details, test_headline, test_lists
from tests.web.dashboard.browser import Browser
from tests.web.dashboard.service import Service, fill

pytestmark = pytest.mark.chaos


@pytest.fixture(scope="module")
def browser():
    """The system's Firefox, over WebDriver BiDi. Without DNS it cannot contact its vendor."""
    options = {
        "channel": "moz-firefox",
        "executable_path": tool("firefox"),
        "firefox_user_prefs": {"network.dns.disabled": True},
    }
    browser = Browser(lambda driver: driver.firefox.launch(**options))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service of its own, since each test adds the same names as it does in Chromium."""
    with Service(str(tmp_path_factory.mktemp("firefox") / "shop.db")) as service:
        yield fill(service)


test_sign_in = test_access.test_a_link_leads_to_its_view_under_a_prefix_after_signing_in
test_two_people = test_actions.test_a_stale_dialog_cannot_approve_the_next_step
test_pivot = test_actions.test_a_pivot_has_exactly_the_actions_that_apply
test_keyboard = test_actions.test_the_keyboard_alone_finds_and_retries_a_job
test_markup = test_details.test_markup_stays_text
test_phone = test_details.test_every_view_fits_a_phone_and_has_no_gap
test_large_integers = test_details.test_large_integers_are_exact
test_odd_names = test_details.test_names_with_any_characters_reach_the_right_thing
test_charts = test_headline.test_the_charts_follow_calls_and_states
test_search = test_lists.test_jobs_are_found_by_each_field_and_back_restores_the_search
test_selection = test_lists.test_actions_on_selected_runs_and_on_all_that_match
