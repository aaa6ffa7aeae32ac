"""The app has a module of its own, so that tasks and routes can both import it."""

from soloq import App

app = App()
