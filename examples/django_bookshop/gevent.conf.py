"""For `gunicorn --config gevent.conf.py --preload`. Django must be loaded after gevent's patch."""

from gevent import monkey

monkey.patch_all()
worker_class = "gevent"
