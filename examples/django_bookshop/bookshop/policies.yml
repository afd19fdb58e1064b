resilience4j:
  ratelimiter.instances.orders:
    limitForPeriod: 5
    limitRefreshPeriod: 1h
    timeoutDuration: 0
    shared: true
    storeTimeout: 5s
  timelimiter.instances.supplier:
    timeoutDuration: 1s
  circuitbreaker.instances.supplier:
    slidingWindowSize: 10
    minimumNumberOfCalls: 3
    waitDurationInOpenState: 30s
