"""One router per section of the site. The type of a route's `user` parameter determines who may call it."""

from daemon.review.routes import accounts, api, arrivals, audit, cases, images, login, queue, reports, urgent

ROUTERS = tuple(
    module.router for module in (accounts, api, arrivals, audit, cases, images, login, queue, reports, urgent)
)
