from labkit.api.forecast import Forecast, forecast
